"""The private API of NumPy that we use, which it has had since 1.17."""

from types import ModuleType


def global_random_state(numpy_random: ModuleType) -> tuple[object, object]:
    """Return the `RandomState` behind the functions of `numpy.random`, and its bit generator.

    scikit-learn reads the same private name when it is given no `random_state`.
    """
    state = numpy_random.mtrand._rand
    return state, state._bit_generator

"""Batches data that a user's function returns as a pair of arrays. It needs no torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from kfp_trainjob.contract.errors import UsageError

Array = NDArray[Any]


def batches_of_pair(inputs: Any, targets: object, size: int) -> Iterator[tuple[object, Array]]:
    """Split all inputs and all targets into batches, and keep the inputs' own container type."""
    targets = numpy.asarray(targets)
    is_numbers = isinstance(inputs, list | tuple) and _is_block_of_numbers(inputs)
    inputs = numpy.asarray(inputs) if is_numbers else inputs
    inputs = list(inputs) if isinstance(inputs, tuple) else inputs
    check_counts(inputs.shape[0] if hasattr(inputs, "shape") else len(inputs), len(targets))
    rows: Any = getattr(inputs, "iloc", inputs)  # A DataFrame keeps its columns' names.
    return ((rows[i : i + size], targets[i : i + size]) for i in range(0, len(targets), size))


def check_counts(inputs: int, targets: int) -> None:
    if inputs != targets:
        raise UsageError(
            f"The data has {inputs:,} inputs and {targets:,} targets.",
            fix="Give one target for each input, with the examples along the first dimension.",
        )


def is_pair(data: object) -> bool:
    """Return whether the data is (all inputs, all targets), and not two examples or batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if not all(hasattr(side, "shape") or isinstance(side, list | tuple) for side in data):
        return False
    return not all(isinstance(side, list | tuple) and _is_input_and_target(side) for side in data)


def _is_block_of_numbers(rows: Sequence[Any]) -> bool:
    arrays = list(map(numpy.asarray, rows))
    return len({each.shape for each in arrays}) == 1 and arrays[0].dtype.kind in "fiub"


def _is_input_and_target(item: Sequence[Any]) -> bool:
    """Tell (input, target) from a list of two inputs or two targets, which have equal shapes."""
    if len(item) != 2:
        return False
    is_tuple_of_arrays = isinstance(item, tuple) and hasattr(item[0], "shape")
    return is_tuple_of_arrays or numpy.shape(item[0]) != numpy.shape(item[1])

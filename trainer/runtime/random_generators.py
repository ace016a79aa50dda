"""Watches the global random generators of Python, NumPy and torch while a data function runs."""

import contextlib
import functools
import random
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.internals.numpy import global_random_state

States = Mapping[str, object]
_Function = Callable[..., object]
_Replacement = tuple[object, object]  # An original, and what stands in for it.

_OWN_GENERATOR = {
    "python": "random.Random(0).{call}(...)",
    "numpy": "numpy.random.default_rng(0).permutation(...) or random_state=0",
    "torch": "generator=torch.Generator().manual_seed(0)",
}
# This module only shuffles the examples that it has just generated.
_SYNTHETIC = "sklearn.datasets._samples_generator"
# The installed modules that refer to none of a set of functions, with the identity and size of
# their namespaces. With Transformers loaded, searching all of them takes a quarter of a second.
_WITHOUT: dict[frozenset[int], dict[str, tuple[int, int]]] = {}
_INSTALLED = (sys.prefix, sys.base_prefix)


@dataclass(frozen=True)
class _Generator:
    get_state: _Function
    set_state: _Function
    seed: _Function


def _generators() -> dict[str, _Generator]:
    """Return the global generator of each library that is loaded."""
    found = {"python": _Generator(random.getstate, random.setstate, random.seed)}
    if np := sys.modules.get("numpy"):
        found["numpy"] = _Generator(np.random.get_state, np.random.set_state, np.random.seed)
    if torch := sys.modules.get("torch"):
        found["torch"] = _Generator(torch.get_rng_state, torch.set_rng_state, torch.manual_seed)
    return found


def states() -> States:
    return {name: each.get_state() for name, each in _generators().items()}


def restore(given: States) -> None:
    """A generator that `given` lacks gets the seed 0."""
    for name, generator in _generators().items():
        if name in given:
            generator.set_state(given[name])
        else:
            generator.seed(0)


class _Watch:
    def __init__(self, target: str, known: Collection[str]) -> None:
        self.target, self.known, self.is_on = target, set(known), True
        self.refusal: UsageError | None = None

    def seeding(self, generator: str, function: _Function) -> _Function:
        @functools.wraps(function)
        def watched(*args: object, **kwargs: object) -> object:
            is_fixed = any(each is not None for each in (*args, *kwargs.values()))
            (self.known.add if is_fixed else self.known.discard)(generator)
            return function(*args, **kwargs)

        return watched

    def splitting(
        self, generator: str, function: _Function, applies: _Function = lambda *_, **__: True
    ) -> _Function:
        @functools.wraps(function)
        def watched(*args: object, **kwargs: object) -> object:
            if self.is_on and generator not in self.known and applies(*args, **kwargs):
                self._refuse(generator, function.__name__)
            return function(*args, **kwargs)

        return watched

    def _refuse(self, generator: str, call: str) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        if _SYNTHETIC in modules:
            return
        where = ""
        if (module := self.target.partition(":")[0]) in modules:
            index = modules.index(module)
            where = f", on line {frames[index].f_lineno},"
            if index and modules[index - 1] != __name__:
                called = frames[index - 1].f_code.co_name  # Such as random_split.
                is_library = modules[index - 1].partition(".")[0] in ("torch", "sklearn", "pandas")
                call = called if is_library and called != "wrapper" else call
        self.refusal = UsageError(
            f"{self.target}{where} calls {call}() with {generator}'s global generator, whose "
            "state in the training is not known here. Its split would put training examples "
            "into the test data.",
            fix="Give the split its own generator, in the training too, as with "
            f"{_OWN_GENERATOR[generator].format(call=call)}.",
        )
        raise self.refusal

    def seeders(self) -> Iterator[_Replacement]:
        for name, generator in _generators().items():
            for function in (generator.set_state, generator.seed):
                yield function, self.seeding(name, function)

    def splitters(self) -> Iterator[_Replacement]:
        yield from ((f, self.splitting("python", f)) for f in (random.shuffle, random.sample))
        if torch := sys.modules.get("torch"):

            def is_global(*_: object, generator: object = None, **__: object) -> bool:
                return generator is None or generator is torch.default_generator

            yield torch.randperm, self.splitting("torch", torch.randperm, is_global)
        if numpy := sys.modules.get("numpy"):
            yield from self._for_numpy(numpy.random)

    def _for_numpy(self, module: types.ModuleType) -> Iterator[_Replacement]:
        def is_without_replacement(*args: object, replace: bool = True, **_: object) -> bool:
            return not (args[2] if len(args) > 2 else replace)

        always = ("permutation", "shuffle")
        watched = {name: self.splitting("numpy", getattr(module, name)) for name in always}
        watched["choice"] = self.splitting("numpy", module.choice, is_without_replacement)
        yield from ((getattr(module, name), function) for name, function in watched.items())
        # scikit-learn takes the object behind those functions. This one shares its state.
        methods = {name: staticmethod(function) for name, function in watched.items()}
        original, bit_generator = global_random_state(module)
        yield original, type("RandomState", (module.RandomState,), methods)(bit_generator)


@contextlib.contextmanager
def left_unseeded() -> Iterator[set[str]]:
    """Yield a set that afterwards has the loaded generators which got no seed in here."""
    watch, unseeded = _Watch("", ()), set(_generators())
    with _replaced(watch.seeders()):
        yield unseeded
    unseeded -= watch.known


@contextlib.contextmanager
def refusing_splits(target: str, known: Collection[str]) -> Iterator[None]:
    """Refuse a split from a global generator, unless it is `known` or has been seeded in here."""
    watch = _Watch(target, known)
    try:
        with _replaced([*watch.seeders(), *watch.splitters()]):
            yield
    finally:
        watch.is_on = False  # The data may have kept one of its functions.
    if watch.refusal:  # The data function has caught it.
        raise watch.refusal


@contextlib.contextmanager
def _replaced(pairs: Iterable[_Replacement]) -> Iterator[None]:
    """Replace them in every module, since `from random import shuffle` copies the reference."""
    pairs = list(pairs)
    forward = {id(original): watched for original, watched in pairs}
    without = _WITHOUT.setdefault(frozenset(forward), {})
    changed, before = [], dict(sys.modules)
    for name, namespace in _namespaces(before):
        if without.get(name) != (id(namespace), len(namespace)):
            if _swap(namespace, forward):
                changed.append(namespace)
            elif str(namespace.get("__file__")).startswith(_INSTALLED):
                without[name] = id(namespace), len(namespace)
    try:
        yield
    finally:
        back = {id(watched): original for original, watched in pairs}
        after = dict(sys.modules)
        new = {name: each for name, each in after.items() if before.get(name) is not each}
        for namespace in [*changed, *(namespace for _, namespace in _namespaces(new))]:
            _swap(namespace, back)


def _namespaces(modules: Mapping[str, object]) -> Iterator[tuple[str, dict[str, object]]]:
    for name, module in modules.items():
        if issubclass(type(module), types.ModuleType):
            yield name, object.__getattribute__(module, "__dict__")  # This loads no lazy module.


def _swap(namespace: dict[str, object], replacements: Mapping[int, object]) -> bool:
    if replacements.keys().isdisjoint(map(id, list(namespace.values()))):
        return False
    found = [name for name, value in list(namespace.items()) if id(value) in replacements]
    namespace.update({name: replacements[id(namespace[name])] for name in found})
    return True

"""Reads and restores the state of each kind of object that a user can save."""

import random
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.checkpoint.tensors import shards
from kfp_trainjob.trainer.internals import torch as internals

RANDOM = "_random"  # A user's key cannot begin with an underscore.
_WITHOUT_STATE_DICT = (Tensor, MutableMapping, torch.Generator, numpy.random.Generator)


def check(state: Mapping[str, object]) -> None:
    if not isinstance(state, Mapping) or not state:
        raise UsageError(
            "Checkpointer has no state.", fix='Pass a dict, such as state={"model": model}.'
        )
    for key, item in state.items():
        if not isinstance(key, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", key, re.ASCII):
            raise UsageError(
                f"state has the key {key!r}, and each key names files.",
                fix="Begin with a letter, and use up to 64 letters, digits, - and _.",
            )
        has_methods = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not has_methods and not isinstance(item, _WITHOUT_STATE_DICT):
            raise UsageError(
                f"state[{key!r}] is a {type(item).__name__}, which cannot be restored in place.",
                fix="Give an object with state_dict and load_state_dict, a tensor, or a dict.",
            )
        if internals.is_module_state_dict(item):
            raise UsageError(
                f"state[{key!r}] is a model's state_dict().", fix="Give the model itself."
            )


def is_shared(item: object) -> bool:
    """Return whether the item is replicated or sharded. Each rank saves its own of any other."""
    return isinstance(item, nn.Module | Optimizer | nn.Parameter) or shards.is_sharded(item)


def unwrap(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := internals.inside_compiled(model)) is not None:
            model = inner
        else:
            return model


def state_of(item: Any) -> Any:
    if isinstance(item, nn.Module):
        own = unwrap(item).state_dict(keep_vars=True)
        return {internals.uncompiled_key(name): value for name, value in own.items()}
    if isinstance(item, torch.Generator):
        return item.get_state()
    if isinstance(item, numpy.random.Generator):
        return item.bit_generator.state
    return item if isinstance(item, Tensor | Mapping) else item.state_dict()


@torch.no_grad()
def load_state(item: Any, state: Any) -> None:
    if isinstance(item, nn.Module):
        own = unwrap(item).state_dict()  # It carries the modules' versions.
        for name in own:
            own[name] = state[internals.uncompiled_key(name)]
        unwrap(item).load_state_dict(own)
    elif isinstance(item, torch.Generator):
        item.set_state(state)
    elif isinstance(item, numpy.random.Generator):
        item.bit_generator.state = state
    elif isinstance(item, Tensor):
        item.copy_(state)
    elif isinstance(item, MutableMapping):
        for name in item.keys() - state.keys():
            del item[name]
        for name, value in state.items():
            old = item.get(name)
            if isinstance(old, Tensor) and _has_shape_and_dtype(value, old):
                load_state(old, value)
            else:
                item[name] = value
    else:
        item.load_state_dict(state)


def _has_shape_and_dtype(value: object, like: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (like.shape, like.dtype)


class RandomState:
    """The state of this process's global random generators."""

    def state_dict(self) -> dict[str, object]:
        version, words, gauss = random.getstate()
        uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        return {
            "python": (version, numpy.array(words, dtype="<u4"), gauss),
            "numpy": numpy.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy(),
            "cuda": torch.cuda.get_rng_state().numpy() if uses_cuda else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"]))
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda"]))

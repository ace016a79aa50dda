"""A state dict as JSON with its tensors taken out, so that nothing has to be pickled."""

import base64
import collections
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from kfp_trainjob.contract.errors import UsageError

Node = Any  # JSON. Every object is a tagged value, such as {"tuple": [...]}.


def encode(value: Any, path: str, take: Callable[[str, Tensor], str]) -> Node:
    """`take` is given each tensor with its path, and returns the name that it is stored by."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Tensor):
        name = take(path, value)
        leaf = {"tensor": name, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
        return leaf | ({"cuda": True} if value.is_cuda else {})
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcU":
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": _text(value.tobytes()), "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Mapping):
        pairs = [[encode(k, path, take), encode(v, f"{path}/{k}", take)] for k, v in value.items()]
        return {"counter" if isinstance(value, collections.Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{path}/{index}", take) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {"set" if isinstance(value, set) else "tuple": items}
    if isinstance(value, collections.deque):
        return {"deque": encode([list(value), value.maxlen], path, take)}
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, torch.dtype):
        return {"torch": dtype_name(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise UsageError(
        f"{path} is a {type(value).__name__}, which cannot be saved without pickle.",
        fix="Keep a state to tensors, arrays, numbers, text, and lists and dicts of those.",
    )


def decode(node: Node, give: Callable[[Node], Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, give) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return give(node)
    if "numpy" in node:
        flat = numpy.frombuffer(base64.b64decode(node["numpy"]), node["dtype"]).copy()
        return flat[0] if node["shape"] is None else flat.reshape(node["shape"])
    ((kind, content),) = node.items()
    return _BUILDERS[kind](decode(content, give))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"This torch has no type {name}.", fix="Use the release that saved it.")
    return dtype


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    "deque": lambda content: collections.deque(*content),
    "tuple": tuple,
    "set": set,
    "float": float,
    "bytes": base64.b64decode,
    "torch": dtype_of,
}

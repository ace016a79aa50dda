"""Encodes a state dict as JSON with its tensors taken out, so that nothing is pickled."""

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


def encode(value: object, path: str, store_tensor: Callable[[str, Tensor], str]) -> Node:
    """`store_tensor` gets each tensor with its path, and returns the tensor's stored name."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Tensor):
        name = store_tensor(path, value)
        leaf = {"tensor": name, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
        return leaf | ({"cuda": True} if value.is_cuda else {})
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcU":
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": _text(value.tobytes()), "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Mapping):
        pairs = [
            [encode(k, path, store_tensor), encode(v, f"{path}/{k}", store_tensor)]
            for k, v in value.items()
        ]
        return {"counter" if isinstance(value, collections.Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{path}/{index}", store_tensor) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {"set" if isinstance(value, set) else "tuple": items}
    if isinstance(value, collections.deque):
        return {"deque": encode([list(value), value.maxlen], path, store_tensor)}
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, torch.dtype):
        return {"torch": dtype_name(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise UsageError(
        f"{path} is a {type(value).__name__}, which cannot be saved without pickle.",
        fix="Keep a state to tensors, arrays, numbers, strings, and lists and dicts of those.",
    )


def decode(node: Node, load_tensor: Callable[[Node], object]) -> Any:
    if isinstance(node, list):
        return [decode(item, load_tensor) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return load_tensor(node)
    if "numpy" in node:
        flat = numpy.frombuffer(base64.b64decode(node["numpy"]), node["dtype"]).copy()
        return flat[0] if node["shape"] is None else flat.reshape(node["shape"])
    ((kind, content),) = node.items()
    return _BUILDERS[kind](decode(content, load_tensor))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"This torch has no type {name}.", fix="Use the release that saved it.")
    return dtype


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


_BUILDERS: dict[str, Callable[[Node], object]] = {
    "dict": dict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    "deque": lambda content: collections.deque(*content),
    "tuple": tuple,
    "set": set,
    "float": float,
    "bytes": base64.b64decode,
    "torch": dtype_of,
}

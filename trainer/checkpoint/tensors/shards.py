"""Which box of a whole tensor a rank holds."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.contract.errors import UsageError


@dataclass(frozen=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        axes = list(zip(self.start, self.shape, other.start, other.shape, strict=True))
        start = tuple(max(a, b) for a, _, b, _ in axes)
        ends = (min(a + m, b + n) for a, m, b, n in axes)
        return Box(start, tuple(max(end - at, 0) for at, end in zip(start, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        axes = zip(self.start, self.shape, outer.start, strict=True)
        return tuple(slice(at - origin, at - origin + size) for at, size, origin in axes)


def is_sharded(tensor: object) -> bool:
    # Importing it takes a second, and without it there can be no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    own: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return own


def box_of(tensor: Any) -> Box:
    if not is_sharded(tensor):
        return Box.whole(tensor.shape)
    start, shape = [0] * tensor.dim(), list(tensor.shape)
    mesh = tensor.device_mesh
    for axis, (placement, at) in enumerate(zip(tensor.placements, _place(mesh), strict=True)):
        if type(placement).__name__ == "Shard":
            each = math.ceil(shape[placement.dim] / mesh.size(axis))
            skipped = min(at * each, shape[placement.dim])
            start[placement.dim] += skipped
            shape[placement.dim] = min(each, shape[placement.dim] - skipped)
        elif not placement.is_replicate():
            raise UsageError(
                f"A tensor has the placement {placement!r}, which cannot be saved.",
                fix="Use DDP, FSDP2 or tensor parallelism, and not the last two on one dimension.",
            )
    return Box(tuple(start), tuple(shape))


def is_first_copy(tensor: Any) -> bool:
    """Of the ranks that hold the same box."""
    places = zip(tensor.placements, _place(tensor.device_mesh), strict=True)
    return all(at == 0 for placement, at in places if placement.is_replicate())


def shaped_like(model: Any, own: Tensor) -> Tensor:
    """`own` is this rank's box. The strides matter too: they decide the order of a sum."""
    like = local(model)
    if own.stride() != like.stride() and own.shape == like.shape:
        own = torch.empty_like(like, dtype=own.dtype, device="cpu").copy_(own)
    if not is_sharded(model):
        return own
    sharded: Tensor = type(model).from_local(
        own.to(like.device),
        model.device_mesh,
        model.placements,
        shape=model.shape,
        stride=model.stride(),
    )
    return sharded


def cut_like(model: Tensor, whole: Tensor) -> Tensor:
    if not is_sharded(model):
        return whole
    return shaped_like(model, whole[box_of(model).within(Box.whole(whole.shape))].contiguous())


def _place(mesh: Any) -> list[int]:
    return list(mesh.get_coordinate())

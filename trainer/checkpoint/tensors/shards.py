"""Works out which box of a whole tensor a rank holds."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from kfp_trainjob.contract.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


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


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    # The import takes a second, and no DTensor can exist before it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if is_sharded(detached) else detached


def box_of(tensor: Any) -> Box:
    if not is_sharded(tensor):
        return Box.whole(tensor.shape)
    from torch.distributed.tensor import Shard

    start, shape = [0] * tensor.dim(), list(tensor.shape)
    for axis, (placement, at) in enumerate(_places(tensor)):
        if type(placement) is Shard:  # A subclass, such as the strided one, has other boxes.
            each = math.ceil(shape[placement.dim] / tensor.device_mesh.size(axis))
            skipped = min(at * each, shape[placement.dim])
            start[placement.dim] += skipped
            shape[placement.dim] = min(each, shape[placement.dim] - skipped)
        elif not placement.is_replicate():
            raise UsageError(
                f"A tensor has the placement {placement!r}, which cannot be saved.",
                fix="Use DDP, FSDP2 or tensor parallelism, and not the last two on one dimension.",
            )
    return Box(tuple(start), tuple(shape))


def is_first_copy(tensor: "DTensor") -> bool:
    """Return whether this rank is the first of those that hold the same box."""
    return all(at == 0 for placement, at in _places(tensor) if placement.is_replicate())


def shaped_like(template: Tensor, own: Tensor) -> Tensor:
    """Give this rank's box the template's sharding and strides, which fix the order of a sum."""
    like = local(template)
    if own.stride() != like.stride() and own.shape == like.shape:
        own = torch.empty_like(like, dtype=own.dtype, device="cpu").copy_(own)
    if not is_sharded(template):
        return own
    sharded: Tensor = type(template).from_local(
        own.to(like.device),
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )
    return sharded


def cut_like(template: Tensor, whole: Tensor) -> Tensor:
    if not is_sharded(template):
        return whole
    own = whole[box_of(template).within(Box.whole(whole.shape))]
    return shaped_like(template, own.contiguous())


def _places(tensor: "DTensor") -> Iterator[tuple["Placement", int]]:
    """Yield the placement and this rank's coordinate on each axis of the mesh."""
    return zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)

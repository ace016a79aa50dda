"""Copies live tensors into host buffers. A copy from a GPU overlaps with the next steps."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]  # Each buffer, and the tensor that goes into it.


def start(pairs: Pairs) -> list[torch.cuda.Event]:
    """Return CUDA events after which the buffers are complete. The tensors may change at once."""
    by_gpu: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
    for buffer, tensor in pairs:
        if tensor.is_cuda:
            by_gpu.setdefault(tensor.device, []).append((buffer, tensor))
        else:
            buffer.copy_(tensor)
    return [_from_gpu(device, own) for device, own in by_gpu.items()]


def _from_gpu(device: torch.device, pairs: Pairs) -> torch.cuda.Event:
    """If the GPU has room for a clone, the training waits only for that clone."""
    computing, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(computing)
    with torch.cuda.stream(side):
        has_room = _has_room(device, sum(tensor.nbytes for _, tensor in pairs))
        if has_room:
            pairs = [(buffer, tensor.clone()) for buffer, tensor in pairs]
            computing.wait_stream(side)
        for buffer, tensor in pairs:
            buffer.copy_(tensor, non_blocking=True)
        if not has_room:
            computing.wait_stream(side)
        copied: torch.cuda.Event = side.record_event()
        return copied


def _has_room(device: torch.device, size: int) -> bool:
    """Require twice the size beyond what torch has reserved, which leaves room for NCCL."""
    return torch.cuda.mem_get_info(device)[0] > 2 * size


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Reuse one stream, since torch keeps freed memory for the stream that allocated it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

"""Copies live tensors into host buffers. From a GPU that goes on beside the next steps."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]  # Each buffer, and the tensor that goes into it.


def start(pairs: Pairs) -> list[Any]:
    """The tensors may change at once. The buffers are whole after the returned CUDA events."""
    by_gpu: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
    for buffer, tensor in pairs:
        if tensor.is_cuda:
            by_gpu.setdefault(tensor.device, []).append((buffer, tensor))
        else:
            buffer.copy_(tensor)
    return [_from_gpu(device, own) for device, own in by_gpu.items()]


def _from_gpu(device: torch.device, pairs: Pairs) -> Any:
    """The training waits only for a copy within the GPU, where there is room for one."""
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
        return side.record_event()


def _has_room(device: torch.device, size: int) -> bool:
    """Beside what torch has reserved for the steps, and with as much to spare for NCCL."""
    return torch.cuda.mem_get_info(device)[0] > 2 * size


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Always the same, since torch keeps freed memory for the stream that had it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

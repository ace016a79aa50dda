"""Joins the process group that torchrun describes."""

import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"


def rank_and_size() -> tuple[int, int]:
    """Outside a process group, a process is the only rank."""
    return (dist.get_rank(), dist.get_world_size()) if _is_joined() else (0, 1)


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def pick_device(local_rank: int = 0, local_size: int = 1) -> torch.device:
    # NCCL cannot share one GPU between ranks.
    if torch.cuda.is_available() and torch.cuda.device_count() >= local_size:
        return torch.device("cuda", local_rank)
    return torch.device("cpu")


def join() -> World:
    device = pick_device(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    world = World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(world.backend, device_id=device if device.type == "cuda" else None)
    return world


def leave() -> None:
    """Only after success: a failing rank must print its traceback before its peers notice."""
    dist.barrier()
    close_group()


def close_group() -> None:
    """gloo can abort a process that exits with its group open, or hang if it closes too soon."""
    if _is_joined():
        time.sleep(0.02)  # Its threads need the GIL to free the last call's tensors.
        dist.destroy_process_group()

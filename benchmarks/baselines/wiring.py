"""What every baseline needs to run on the CPU or on a GPU."""

import argparse
import os

import torch
import torch.distributed as dist


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `--device`, which is the CPU even on a machine that has a GPU."""
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return found


def join(kind: str) -> torch.device:
    """Join torchrun's process group, and return this rank's device."""
    if kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def mark(text: str, device: torch.device) -> None:
    """Print a line that is timed, once the GPU has done the work that is queued for it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    print(text, flush=True)

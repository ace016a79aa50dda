"""Functions that tests run as jobs. A function's module travels with it, so they stand apart."""

import atexit
import os
import time

import torch
import torch.distributed as dist


def ddp():
    """Reduces until the test opens the gate."""
    dist.init_process_group("gloo")
    print("started")
    stop = torch.zeros(1)
    while not stop:
        time.sleep(0.05)
        stop += os.path.exists("/kfp-trainjob/pvc/models/go")
        dist.all_reduce(stop)


def fill_shared_memory():
    data = torch.utils.data.TensorDataset(torch.zeros(4, 2**20))
    next(iter(torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, timeout=20)))


def raise_and_exit_late():
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        atexit.register(lambda: (dist.destroy_process_group(), time.sleep(20)))
        raise ValueError("the real cause")
    dist.all_reduce(torch.ones(1))

"""A user's own loop, whose state has every type of value that a Checkpointer stores."""

import collections
import math

import numpy
import torch
from torch import nn
from torch.utils.data import TensorDataset

from kfp_trainjob.trainer import Checkpointer, ResumableLoader


def notes():
    return {
        "tuple": (1, "two", None, [True, 0.1]),
        "set": {3, 5},
        "counter": collections.Counter("hello"),
        "deque": collections.deque([1.5, 2.5], maxlen=4),
        "bytes": b"\x00\xff",
        "not finite": [math.inf, -math.inf, math.nan],
        "dtype": torch.bfloat16,
        "array": numpy.arange(6, dtype="int16").reshape(2, 3),
        "scalar": numpy.float32(0.25),
        "keys": {7: "a number", (1, 2): "a pair"},
        "bfloat16": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128),
        "mask": torch.tensor([[True, False]]),
        "empty": torch.zeros(0, 3),
    }


def train(series, until, seed=0, config=None):
    """Continue the series up to a step. Return the first step, the last numbers and the notes."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    inputs = torch.arange(42).reshape(14, 3) % 11 / 8
    loader = ResumableLoader(TensorDataset(inputs, inputs[:, :1] * 2), batch_size=4, epochs=5)
    state = {
        "model": model,
        "optimizer": optimizer,
        "data": loader,
        "notes": {},
        "total": torch.zeros(()),
        "torch_noise": torch.Generator().manual_seed(seed),
        "numpy_noise": numpy.random.default_rng(seed),
    }
    with Checkpointer(series, state, every=0, keep=3, config=config or {"rate": 0.05}) as saver:
        step = first = saver.restore() or 0
        if not step:
            state["notes"].update(notes())
        for features, targets in loader:
            noise = torch.rand((), generator=state["torch_noise"]) + state["numpy_noise"].random()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(features), targets + noise + torch.rand(()))
            loss.backward()
            optimizer.step()
            state["total"] += loss.detach()
            step += 1
            saver.save(step, score=abs(step - 2))
            if step == until:
                break
    weights = torch.cat([tensor.flatten() for tensor in model.state_dict().values()])
    return first, [*weights.tolist(), state["total"].item()], state["notes"]

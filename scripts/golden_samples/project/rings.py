"""A user's recipe whose result depends on everything that a resume must bring back."""

import os
import random
import signal

import numpy
import torch
from torch import nn
from torch.utils.data import TensorDataset

from kfp_trainjob.trainer import Recipe


class Noise(nn.Module):
    """Draws from the generators of Python, NumPy and torch."""

    def forward(self, values):
        if not self.training:
            return values
        return values + 0.1 * (torch.rand_like(values) + random.random() - numpy.random.rand())


def points(size, seed):
    # Whole numbers divided by 64 have the same bytes on every CPU.
    generator = random.Random(seed)
    xy = torch.tensor([[int(generator.random() * 64) for _ in "xy"] for _ in range(size)])
    return TensorDataset(xy / 64, (xy.square().sum(1) > 2600).long())


def recipe(epochs=3, width=8, preempt_at=0, keep_best=True):
    class Preempted(torch.optim.AdamW):
        def step(self):
            super().step()
            if next(iter(self.state.values()))["step"] == preempt_at:
                os.kill(os.getpid(), signal.SIGTERM)

    def model():
        hidden = [nn.Linear(2, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), Noise()]
        return nn.Sequential(*hidden, nn.Linear(width, 2))

    return Recipe(
        model=model,
        train_data=lambda: points(80, seed=1),
        validation_data=lambda: points(20, seed=2),
        test_data=lambda: points(200, seed=3),
        optimizer=lambda parameters: Preempted(parameters, lr=0.05),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8),
        classes=["inside", "outside"],
        epochs=epochs,
        batch_size=16,
        seed=5,
        keep_best=keep_best,
    )

"""A recipe that uses all that a resume must bring back, and can be held in the middle."""

import os
import time

import torch
from torch import nn

from kfp_trainjob.trainer import Recipe


def net():
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 2))


def data(size):
    inputs = torch.rand(size, 2, 4, 4)
    return torch.utils.data.TensorDataset(inputs, (inputs.mean((1, 2, 3)) > 0.5).long())


class Told(torch.optim.AdamW):
    """Prints each step, and dawdles for as long as the file $DAWDLE is missing."""

    def step(self):
        super().step()
        count = int(next(iter(self.state.values()))["step"])
        if os.environ["RANK"] == "0":
            print(f"made step {count}.")
        if count > 2 and not os.path.exists(os.environ.get("DAWDLE", "/")):
            time.sleep(0.5)


def everything(**options):
    settings = {"epochs": 3, "batch_size": 2, "accumulate": 2, "clip_norm": 0.5, **options}
    return Recipe(
        model=net,
        train_data=lambda: data(250),
        validation_data=lambda: data(11),
        optimizer=lambda parameters: Told(parameters, lr=0.01),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.02, steps
        ),
        channels_last=True,
        keep_best=False,
        **settings,
    )

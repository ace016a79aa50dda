"""A tiny network, trained for a few steps in this process on any device."""

import torch
from torch import nn

from kfp_trainjob.trainer import Recipe
from kfp_trainjob.trainer.distributed import World
from kfp_trainjob.trainer.loop.train_step import TrainStep


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))


def trained(device, **options):
    recipe = Recipe(model=net, train_data=list, channels_last=True, **options)
    stepper, generator = TrainStep(recipe, World(0, 1, device)), torch.Generator().manual_seed(1)
    for _ in range(5):
        stepper.step(torch.rand(8, 2, 4, 4, generator=generator), torch.arange(8) % 2)
    return stepper

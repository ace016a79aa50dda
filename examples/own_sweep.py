"""Searches a grid for a recipe's best settings, and scores and exports the winner."""

from typing import NamedTuple

import torch
from kfp import dsl
from torch import nn

from kfp_trainjob.components import evaluate, export, sweep
from kfp_trainjob.trainer import Recipe


class Outputs(NamedTuple):
    accuracy: float
    params: dict


def circle(width: int) -> Recipe:
    def points(count: int, seed: int) -> torch.utils.data.Dataset:
        xy = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        return torch.utils.data.TensorDataset(xy, (xy.norm(dim=1) < 0.8).long())

    return Recipe(
        model=lambda: nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2)),
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.05),
        train_data=lambda: points(4000, seed=0),
        validation_data=lambda: points(500, seed=1),
        test_data=lambda: points(500, seed=2),
        epochs=2,
    )


@dsl.pipeline
def own_sweep(widths: list = [2, 8, 32]) -> Outputs:  # noqa: B006
    best = sweep(train={"recipe": circle}, space={"width": widths})
    export(checkpoint=best.checkpoint_uri, formats=["safetensors"])
    return Outputs(evaluate(checkpoint=best.checkpoint_uri).outputs["score"], best.params)

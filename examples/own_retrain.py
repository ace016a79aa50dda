"""Retrains on a CSV file of x, y and a label whenever that file changes."""

import torch
from kfp import dsl

from kfp_trainjob.components import retrain
from kfp_trainjob.trainer import Recipe


def points(table: str) -> Recipe:
    def part(held_out: bool) -> torch.utils.data.Dataset:
        with open(table) as file:
            rows = torch.tensor([list(map(float, line.split(","))) for line in file])
        rows = rows[(torch.arange(len(rows)) % 5 == 0) == held_out]
        return torch.utils.data.TensorDataset(rows[:, :2], rows[:, 2].long())

    return Recipe(
        model=lambda: torch.nn.Linear(2, 2),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        train_data=lambda: part(held_out=False),
        test_data=lambda: part(held_out=True),
        epochs=5,
    )


@dsl.pipeline
def own_retrain(table: str) -> str:
    outcome = retrain(
        data=table,
        train={"recipe": points, "params": {"table": table}},
        export={"formats": ["safetensors"]},
        promote={"at_least": 0.9, "beat_current": True},
        alias="points",
    )
    return outcome.reason

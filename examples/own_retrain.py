"""Retrains on a CSV file of x, y and a label whenever that file changes."""

import zlib

import torch
from kfp import dsl

from kfp_trainjob.components import retrain
from kfp_trainjob.trainer import Recipe


def is_held_out(row: list[float]) -> bool:
    """By the point itself, so that no row changes sides when others are added or reordered."""
    return zlib.crc32(repr(row[:2]).encode()) % 5 == 0


def points(table: str) -> Recipe:
    def part(held_out: bool) -> torch.utils.data.Dataset:
        with open(table) as file:
            table_rows = [list(map(float, line.split(","))) for line in file if line.strip()]
        rows = torch.tensor([row for row in table_rows if is_held_out(row) == held_out])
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
        promote={"at_least": 0.9},
        alias="points",
    )
    return outcome.reason

import torch
from kfp import dsl
from torch import nn
from torch.utils.data import TensorDataset

from kfp_trainjob.components import evaluate, train
from kfp_trainjob.trainer import Recipe


def wave(count, seed):
    x = torch.rand(count, 1, generator=torch.Generator().manual_seed(seed)) * 6 - 3
    return TensorDataset(x, x.sin())


def recipe(width, epochs):
    return Recipe(
        model=lambda: nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)),
        train_data=lambda: wave(4000, seed=0),
        test_data=lambda: wave(500, seed=1),
        loss=nn.functional.mse_loss,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.02),
        metrics=lambda outputs, targets: {"worst_error": (outputs - targets).abs().max()},
        epochs=epochs,
    )


@dsl.pipeline
def own_recipe(epochs: int = 10) -> dict:
    trained = train(recipe=recipe, params={"width": 32, "epochs": epochs}, num_nodes=2)
    return evaluate(checkpoint=trained.outputs["checkpoint"]).outputs["scores"]

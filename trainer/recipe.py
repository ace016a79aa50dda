"""A recipe: the parts of a training that are the user's, for the loop that is ours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from kfp_trainjob.contract.catalog import RECIPES
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer import usercode

Metrics = Callable[[Tensor, Tensor], Mapping[str, Any] | float | Tensor]


def _adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train, on what, and how to score it.

    The model and the data are given as functions, so that a step builds only what it needs:
    training never calls `test_data`, and exporting calls neither.

    Attributes:
        model: Builds the model, which takes one batch of inputs.
        train_data: Gives a map-style dataset of `(input, target)` pairs.
        test_data: Gives the held-out dataset that `evaluate` scores.
        loss: `loss(outputs, targets)`, as the mean over a batch.
        optimizer: Builds the optimiser from the model's parameters.
        schedule: Maps the share of training done, from 0 to 1, to a learning-rate factor.
        metrics: `metrics(outputs, targets)` over all test data: a number or a dict of numbers.
        classes: The name of each class, in the order of the model's outputs.
        epochs: Passes over the training data, each in a new order.
        batch_size: Examples in one step on each rank.
        seed: Fixes the initial weights, the order of the data and dropout.
        channels_last: Faster convolutions. It breaks a model that calls `.view`.
        workers: Data loader processes on each rank.
    """

    model: Callable[[], nn.Module]
    train_data: Callable[[], Dataset[Any]]
    test_data: Callable[[], Dataset[Any]] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] = _adamw
    schedule: Callable[[float], float] | None = None
    metrics: Metrics | None = None
    classes: Sequence[str] = ()
    epochs: int = 1
    batch_size: int = 64
    seed: int = 0
    channels_last: bool = False
    workers: int = 0

    def __post_init__(self) -> None:
        for name in ("model", "train_data", "optimizer", "test_data"):
            value = getattr(self, name)
            if value is None and name == "test_data":
                continue
            if isinstance(value, nn.Module) or not callable(value):
                raise UsageError(
                    f"Recipe's {name} is a {type(value).__name__}.",
                    fix=f"Give a function that builds it, such as {name}=lambda: ...",
                )
        for name, least in (("epochs", 1), ("batch_size", 1), ("seed", 0), ("workers", 0)):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise UsageError(
                    f"Recipe's {name} is {value!r}.", fix=f"Give a whole number, {least} or more."
                )


def build(target: str, params: Mapping[str, Any]) -> Recipe:
    """The recipe that a built-in name or `module:function` stands for."""
    if builtin := RECIPES.get(target):
        target, params = builtin.factory, builtin.with_defaults(params)
    found = usercode.resolve(target)
    if isinstance(found, Recipe) and params:
        raise UsageError(
            f"{target} is a finished Recipe, so params= cannot reach it.",
            fix="Name a function that takes the parameters and returns a Recipe.",
        )
    recipe = usercode.call(target, params) if callable(found) else found
    if not isinstance(recipe, Recipe):
        raise UsageError(
            f"{target} gave a {type(recipe).__name__}.",
            fix="Return a kfp_trainjob.trainer.Recipe, or pass a training function as code=.",
        )
    return recipe

"""Scores a rebuilt model on held-out data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.trainer import batches, scores, usercode
from kfp_trainjob.trainer.distributed import pick_device
from kfp_trainjob.trainer.models import Rebuilt, main_output
from kfp_trainjob.trainer.recipe import Recipe

_BATCH_SIZE = 256


@torch.no_grad()
def evaluate(found: Rebuilt, options: Mapping[str, Any]) -> dict[str, Any]:
    recipe = found.recipe
    torch.manual_seed(recipe.seed if recipe else 0)
    if options.get("data"):
        data = usercode.call(options["data"], options.get("data_args") or {}, "data_args")
    elif recipe and recipe.test_data:
        data = recipe.test_data()
    else:
        raise UsageError(
            "There is no data to evaluate on.",
            fix='Pass data="module:function", or give the recipe test_data.',
        )
    outputs, targets = _predict(found.model, data, options.get("batch_size") or _BATCH_SIZE)

    classes = options.get("classes") or found.record.get("classes") or []
    metrics = recipe.metrics if recipe else None
    if options.get("metrics"):
        metrics = usercode.resolve(options["metrics"])
    scored, own = score_all(outputs, targets, recipe, classes, metrics)
    figures = scored.scores

    main = options.get("score") or next(
        (name for name in ("accuracy", *own, "loss") if name in figures), None
    )
    if main is None:
        raise UsageError(
            f"Outputs of shape {list(outputs.shape)} and targets of shape {list(targets.shape)} "
            "are neither a classification nor a regression.",
            fix="Pass metrics=, a function of (outputs, targets).",
        )
    if main not in figures:
        general = [name for name in figures if "/" not in name]
        raise UsageError(f"There is no score {main!r}.", fix=choices(main, general))
    if outputs.isnan().any() or not math.isfinite(figures[main]):
        raise Error(
            f"The model's outputs or its {main} are not numbers, so it has no score.",
            fix="Check whether its training diverged.",
        )
    for name in [name for name, value in figures.items() if not math.isfinite(value)]:
        say(f"{name} is {figures.pop(name)}, which KFP cannot carry, so it is left out.")
    say(f"Evaluated {count(len(targets), 'example')}: {headline(figures)}")
    return {"scores": figures, "score": figures[main], "confusion": scored.confusion}


def score_all(
    outputs: Tensor, targets: Tensor, recipe: Recipe | None, classes: Sequence[str], metrics: Any
) -> tuple[scores.Scored, list[str]]:
    """Also returns the names of the user's own scores."""
    scored = scores.standard(outputs, targets, classes)
    if recipe:
        scored.scores["loss"] = float(recipe.loss(outputs, targets))
    own = _numbers(metrics(outputs, targets), metrics) if metrics else {}
    scored.scores.update(own)
    return scored, list(own)


def headline(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if "/" not in name)


def _predict(model: torch.nn.Module, data: Any, batch_size: int) -> tuple[Tensor, Tensor]:
    device = pick_device()
    model.to(device)
    precision = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)

    def prepared(inputs: Tensor) -> Tensor:
        """NumPy's default is float64, which a float32 model refuses."""
        return inputs.to(device, precision if inputs.dtype == torch.float64 else None)

    pairs = [
        (main_output(model(prepared(inputs))).cpu(), targets.cpu())
        for inputs, targets in batches.whole(data, batch_size)
    ]
    if not pairs:
        raise UsageError("The data to evaluate on is empty.", fix="Check where it is read from.")
    return joined(pairs)


def joined(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    # A model that squeezes its output gives no batch dimension for a batch of one.
    outputs, targets = (
        torch.cat([batch if batch.dim() else batch[None] for batch in part])
        for part in zip(*pairs, strict=True)
    )
    return outputs, targets


def _numbers(result: Any, function: object) -> dict[str, float]:
    name = getattr(function, "__name__", "")
    if not isinstance(result, Mapping):
        result = {name if name.isidentifier() else "metric": result}
    try:
        return {str(key): float(value) for key, value in result.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The metric function gave something other than numbers: {error}.",
            fix="Return a number, or a flat dict of numbers.",
        ) from error

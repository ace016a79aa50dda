"""Scores a rebuilt model on held-out data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.trainer import batches, scores, usercode
from kfp_trainjob.trainer.distributed import pick_device
from kfp_trainjob.trainer.models import Rebuilt, main_output
from kfp_trainjob.trainer.recipe import Recipe
from kfp_trainjob.trainer.seen import Seen

_BATCH_SIZE = 256


@torch.no_grad()
def evaluate(found: Rebuilt, options: Mapping[str, Any]) -> dict[str, Any]:
    seen = Seen()
    (outputs,), targets = _predict([found.model], _batches(found, options), seen)
    scored, own = _score(found, options, outputs, targets)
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
    left_out = [name for name, value in figures.items() if not math.isfinite(value)]
    for name in left_out:
        say(f"{name} is {figures.pop(name)}, which KFP cannot carry, so it is left out.")
    say(f"Evaluated {count(len(targets), 'example')}: {headline(figures)}")
    return {
        "scores": figures,
        "main": main,
        "left_out": left_out,
        "examples": len(targets),
        "data": seen.fingerprint,
        "source": {**found.origin.reference, "weights": found.weights},
        "confusion": scored.confusion,
        "mistakes": seen.mistakes(scored.classes),
    }


@torch.no_grad()
def compare(found: Rebuilt, rival: torch.nn.Module, options: Mapping[str, Any]) -> dict[str, Any]:
    """Scores two models in one pass, so that both get the very same examples."""
    both, targets = _predict([found.model, rival], _batches(found, options), None)
    if both[0].shape != both[1].shape:
        shapes = [list(outputs.shape[1:]) for outputs in both]
        raise UsageError(f"Its outputs have the shape {shapes[1]}, and the new one's {shapes[0]}.")
    own, other = (_score(found, options, outputs, targets)[0].scores for outputs in both)
    if both[1].isnan().any():
        other = dict.fromkeys(other, math.nan)
    return {"challenger": own, "champion": other}


def _batches(found: Rebuilt, options: Mapping[str, Any]) -> Iterator[batches.Batch]:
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
    return batches.whole(data, options.get("batch_size") or _BATCH_SIZE)


def _score(
    found: Rebuilt, options: Mapping[str, Any], outputs: Tensor, targets: Tensor
) -> tuple[scores.Scored, list[str]]:
    classes = options.get("classes") or found.record.get("classes") or []
    metrics = found.recipe.metrics if found.recipe else None
    if options.get("metrics"):
        metrics = usercode.resolve(options["metrics"])
    return score_all(outputs, targets, found.recipe, classes, metrics)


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


def _predict(
    models: Sequence[torch.nn.Module], data: Iterator[batches.Batch], seen: Seen | None
) -> tuple[list[Tensor], Tensor]:
    device = pick_device()
    pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in models]
    precisions = [
        next((p.dtype for p in model.to(device).parameters() if p.is_floating_point()), None)
        for model in models
    ]
    for inputs, targets in data:
        for model, precision, own in zip(models, precisions, pairs, strict=True):
            # NumPy's default is float64, which a float32 model refuses. A model may also change
            # its input in place.
            dtype = precision if inputs.dtype == torch.float64 else None
            outputs = main_output(model(inputs.to(device, dtype, copy=True)))
            own.append((outputs.cpu(), targets.cpu()))
        if seen:
            seen.add(inputs.cpu(), *pairs[0][-1])
    if not pairs[0]:
        raise UsageError("The data to evaluate on is empty.", fix="Check where it is read from.")
    whole = [joined(own) for own in pairs]
    return [outputs for outputs, _ in whole], whole[0][1]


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

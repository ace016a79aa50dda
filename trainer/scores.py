"""Figures from a model's outputs and the right answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.families.subject import Array

# Scores travel in the next step's 128 KiB of arguments, and a larger matrix is unreadable.
MAX_LISTED_CLASSES = 100
_LEAST_CHANCE = 1e-12


@dataclass
class Scored:
    scores: dict[str, float] = field(default_factory=dict)
    confusion: dict[str, Any] | None = None  # Rows are true classes, columns are predictions.
    classes: list[str] = field(default_factory=list)


def standard(
    outputs: Array, targets: Array, classes: Sequence[str], *, logits: bool = True
) -> Scored:
    """The usual figures for a classifier or a regression; none for anything else."""
    if len(outputs) != len(targets) or not (_is_number(outputs) and _is_number(targets)):
        return Scored()
    if not logits and outputs.dtype.kind in "iub" and outputs.size == targets.size == len(targets):
        predicted, labels = outputs.ravel().astype(int), targets.ravel().astype(int)
        width = len(classes) or int(max(predicted.max(), labels.max())) + 1
        return _classification(predicted, labels, width, classes)
    if pair := as_classification(outputs, targets, logits=logits):
        chances, labels = pair
        scored = _classification(chances.argmax(1), labels, chances.shape[1], classes)
        scored.scores = {
            "loss": float(-chances[numpy.arange(len(labels)), labels].mean()),
            **scored.scores,
        }
        return scored
    if outputs.size == targets.size:
        error = outputs.astype(float).ravel() - targets.astype(float).ravel()
        return Scored({"loss": float(numpy.square(error).mean()), "mae": float(abs(error).mean())})
    return Scored()


def as_classification(
    outputs: Array, targets: Array, *, logits: bool
) -> tuple[Array, Array] | None:
    """Log-probabilities with a column for each class, and labels.

    Without `logits`, outputs that look like probabilities are those, and targets may be one-hot.
    """
    if not (outputs.ndim and targets.ndim and _is_number(outputs) and _is_number(targets)):
        return None
    has_classes = outputs.ndim == 2 and outputs.shape[1] > 1
    if not logits and has_classes and targets.shape == outputs.shape and _is_one_hot(targets):
        targets = targets.argmax(1)
    # Labels that came through NumPy or pandas are often floats.
    may_be_float = has_classes or (not logits and _is_chance(outputs))
    is_whole = targets.dtype.kind != "f" or (may_be_float and (targets == targets.round()).all())
    if not (
        targets.size == len(targets) == len(outputs) and is_whole and numpy.isfinite(targets).all()
    ):
        return None
    labels, values = targets.ravel().astype(int), outputs.astype(float)
    is_chance = not logits and _is_chance(values)
    if not has_classes:
        if values.size != len(labels) or labels.min() < 0 or labels.max() > 1:
            return None
        values = values.reshape(-1, 1)
        values = numpy.hstack([1 - values if is_chance else numpy.zeros_like(values), values])
    if is_chance and numpy.allclose(values.sum(1), 1, atol=1e-2):
        values = numpy.log(values.clip(_LEAST_CHANCE))
    with numpy.errstate(all="ignore"):
        values = values - values.max(1, keepdims=True)
        return values - numpy.log(numpy.exp(values).sum(1, keepdims=True)), labels


def of_user(function: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> dict[str, float]:
    result, name = function(outputs, targets), getattr(function, "__name__", "")
    if not isinstance(result, Mapping):
        result = {name if name.isidentifier() else "metric": result}
    try:
        return {str(key): float(value) for key, value in result.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The metric function gave something other than numbers: {error}.",
            fix="Return a number, or a flat dict of numbers.",
        ) from error


def headline(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if "/" not in name)


def _is_number(values: Array) -> bool:
    return values.dtype.kind in "fiub"


def _is_chance(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _is_one_hot(targets: Array) -> bool:
    return bool(numpy.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all())


def _classification(predicted: Array, labels: Array, width: int, classes: Sequence[str]) -> Scored:
    if classes and (len(classes) != width or len(set(classes)) != width):
        raise UsageError(
            f"The model has {width} classes, and {len(set(classes))} different names are given.",
            fix="Give one name for each of the model's outputs, in their order.",
        )
    if min(labels.min(), predicted.min()) < 0 or max(labels.max(), predicted.max()) >= width:
        raise UsageError(
            f"The labels run from {labels.min()} to {labels.max()}, and the model has "
            f"{width} classes.",
            fix=f"Number the classes from 0 to {width - 1}.",
        )
    names = list(classes) or [str(i) for i in range(width)]
    right, support, chosen = (
        numpy.bincount(each, minlength=width).astype(float)
        for each in (labels[predicted == labels], labels, predicted)
    )
    f1 = 2 * right / (support + chosen).clip(1)
    # A class that is neither in the data nor predicted has no F1.
    overall = {"accuracy": right.sum() / len(labels), "macro_f1": f1[support + chosen > 0].mean()}
    scored = Scored({name: float(value) for name, value in overall.items()}, classes=names)
    if width <= MAX_LISTED_CLASSES:
        figures = {"precision": right / chosen.clip(1), "recall": right / support.clip(1)}
        figures |= {"f1": f1, "support": support}
        for i, name in enumerate(names):
            scored.scores |= {f"{key}/{name}": float(row[i]) for key, row in figures.items()}
        matrix = numpy.bincount(labels * width + predicted, minlength=width**2)
        scored.confusion = {"classes": names, "matrix": matrix.reshape(width, width).tolist()}
    return scored

"""Figures from a model's outputs and the right answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kfp_trainjob.contract.errors import UsageError

# Scores travel in the next step's 128 KiB of arguments, and a larger matrix is unreadable.
MAX_LISTED_CLASSES = 100


@dataclass
class Scored:
    scores: dict[str, float] = field(default_factory=dict)
    confusion: dict[str, Any] | None = None  # Rows are true classes, columns are predictions.
    classes: list[str] = field(default_factory=list)


def standard(outputs: Tensor, targets: Tensor, classes: Sequence[str]) -> Scored:
    """The usual figures for a classifier or a regression; none for anything else."""
    if len(outputs) != len(targets):
        return Scored()
    if pair := as_classification(outputs, targets):
        return _classification(*pair, classes)
    if outputs.numel() == targets.numel():
        error = outputs.double().flatten() - targets.double().flatten()
        return Scored({"loss": error.square().mean().item(), "mae": error.abs().mean().item()})
    return Scored()


def as_classification(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Logits with a column for each class, and labels."""
    one_each = targets.numel() == len(targets) == len(outputs)
    has_classes = outputs.dim() == 2 and outputs.shape[1] > 1
    # Labels that came through NumPy or pandas are often floats.
    if one_each and (not targets.is_floating_point() or (has_classes and _is_whole(targets))):
        labels = targets.flatten().long()
        if has_classes:
            return outputs.float(), labels
        if outputs.numel() == len(labels) and labels.min() >= 0 and labels.max() <= 1:
            logit = outputs.float().reshape(-1, 1)
            return torch.cat([torch.zeros_like(logit), logit], 1), labels
    return None


def _is_whole(targets: Tensor) -> bool:
    return bool(targets.isfinite().all() and (targets == targets.round()).all())


def class_names(classes: Sequence[str], width: int) -> list[str]:
    if classes and (len(classes) != width or len(set(classes)) != width):
        raise UsageError(
            f"The model has {width} classes, and {len(set(classes))} different names are given.",
            fix="Give one name for each of the model's outputs, in their order.",
        )
    return list(classes) or [str(i) for i in range(width)]


def _classification(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> Scored:
    width = logits.shape[1]
    names = class_names(classes, width)
    if labels.min() < 0 or labels.max() >= width:
        raise UsageError(
            f"The labels run from {labels.min()} to {labels.max()}, and the model has "
            f"{width} classes.",
            fix=f"Number the classes from 0 to {width - 1}.",
        )
    predicted = logits.argmax(1)
    right = labels[predicted == labels].bincount(minlength=width).double()
    support = labels.bincount(minlength=width).double()
    chosen = predicted.bincount(minlength=width).double()
    f1 = 2 * right / (support + chosen).clamp(min=1)
    scored = Scored(
        {
            "loss": functional.cross_entropy(logits, labels).item(),
            "accuracy": right.sum().item() / len(labels),
            # A class that is neither in the data nor predicted has no F1.
            "macro_f1": f1[support + chosen > 0].mean().item(),
        },
        classes=names,
    )
    if width <= MAX_LISTED_CLASSES:
        figures = {
            "precision": right / chosen.clamp(min=1),
            "recall": right / support.clamp(min=1),
            "f1": f1,
            "support": support,
        }
        for i, name in enumerate(names):
            scored.scores |= {f"{key}/{name}": row[i].item() for key, row in figures.items()}
        matrix = (labels * width + predicted).bincount(minlength=width**2).reshape(width, width)
        scored.confusion = {"classes": names, "matrix": matrix.tolist()}
    return scored

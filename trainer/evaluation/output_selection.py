"""Chooses which output to score when a model has several."""

from collections.abc import Mapping
from typing import Any

import numpy

from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.trainer.data.arrays import Array

Key = str | int


def by_key(outputs: object) -> dict[Key, Any]:
    """Return each output by its key, or else by its position."""
    if hasattr(outputs, "_asdict"):  # It is a named tuple.
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return dict(enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]))


def explicit_key(outputs: Mapping[Key, object], wanted: Key | None) -> Key | None:
    """Return the key that `output=` names, or else `logits` if the model has it, or else None."""
    keys = list(outputs)
    if wanted is None:
        return "logits" if "logits" in keys else None
    if isinstance(wanted, int) and -len(keys) <= wanted < len(keys):
        wanted = keys[wanted]
    if wanted not in keys or not hasattr(outputs[wanted], "shape"):
        known = [str(key) for key in keys if hasattr(outputs[key], "shape")]
        raise UsageError(
            f"output is {wanted!r}, and the model has no such tensor.", fix=choices(wanted, known)
        )
    return wanted


def choose(outputs: Mapping[Key, object], targets: Array, classes: int, wanted: Key | None) -> Key:
    """Return the key of the only output that fits the targets. `classes` is 0 if unknown."""
    if (key := explicit_key(outputs, wanted)) is not None:
        return key
    shapes = {key: tuple(each.shape) for key, each in outputs.items() if hasattr(each, "shape")}
    widths = _widths(targets, classes)
    fitting = [
        key
        for key, shape in shapes.items()
        if len(shapes) == 1 or (shape[:1] == targets.shape[:1] and _width(shape) in widths)
    ]
    if len(fitting) != 1:
        listed = ", ".join(f"{key!r} of shape {list(shape)}" for key, shape in shapes.items())
        raise UsageError(
            f"It is not clear which of the model's outputs to score: {listed or 'it has none'}.",
            fix="Give its index or key as output=, or return a dict that has it as 'logits'.",
        )
    return fitting[0]


def _widths(targets: Array, classes: int) -> set[int]:
    """Return the numbers of values per example that a prediction of these targets may have."""
    if _width(targets.shape) > 1 or targets.dtype.kind not in "fiub":
        return {_width(targets.shape)}
    if not (targets.astype(float) % 1 == 0).all():
        return {1}
    classes = classes or max(int(targets.max()) + 1, 2)
    return {classes, 1} if classes == 2 else {classes}


def _width(shape: tuple[int, ...]) -> int:
    return int(numpy.prod(shape[1:]))

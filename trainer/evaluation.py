"""Scores a model on held-out data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.trainer import scores, usercode
from kfp_trainjob.trainer.families.subject import Array, Subject
from kfp_trainjob.trainer.seen import Seen

_BATCH_SIZE = 256


def evaluate(found: Subject, options: Mapping[str, Any]) -> dict[str, Any]:
    seen = Seen(logits=found.gives_logits)
    (native,), targets = _predict([found], options, seen)
    scored, own = _score(found, options, native, targets)
    figures, outputs = scored.scores, found.as_array(native)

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
    if _has_nan(outputs) or not math.isfinite(figures[main]):
        raise Error(
            f"The model has no score: its outputs hold NaN, or its {main} is not finite.",
            fix="Check whether its training diverged.",
        )
    left_out = [name for name, value in figures.items() if not math.isfinite(value)]
    for name in left_out:
        say(f"{name} is {figures.pop(name)}, which KFP cannot carry, so it is left out.")
    say(f"Evaluated {count(len(targets), 'example')}: {scores.headline(figures)}")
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


def compare(found: Subject, rival: Subject, options: Mapping[str, Any]) -> dict[str, Any]:
    """Scores two models in one pass, so that both get the very same examples."""
    if type(found) is not type(rival):
        raise UsageError("It is a model of another framework.")
    both, targets = _predict([found, rival], options, None)
    if both[0].shape != both[1].shape:
        shapes = [list(outputs.shape[1:]) for outputs in both]
        raise UsageError(f"Its outputs have the shape {shapes[1]}, and the new one's {shapes[0]}.")
    own, other = (_score(found, options, outputs, targets)[0].scores for outputs in both)
    if _has_nan(found.as_array(both[1])):
        other = dict.fromkeys(other, math.nan)
    return {"challenger": own, "champion": other}


def _predict(
    models: Sequence[Subject], options: Mapping[str, Any], seen: Seen | None
) -> tuple[list[Any], Any]:
    """On the data of the first."""
    first = models[0]
    for model in reversed(models):
        model.prepare()
    if (data := first.held_out(options)) is None:
        raise UsageError(
            "There is no data to evaluate on.",
            fix='Pass data="module:function", or give the recipe test_data.',
        )
    rows = []
    for inputs, targets in first.batches(data, options.get("batch_size") or _BATCH_SIZE):
        rows.append([*(model.predict(inputs) for model in models), targets])
        if seen:
            seen.add(*map(first.as_array, (inputs, rows[-1][0], targets)))
    if not rows:
        raise UsageError("The data to evaluate on is empty.", fix="Check where it is read from.")
    *outputs, targets = map(first.join, zip(*rows, strict=True))
    return outputs, targets


def _score(
    found: Subject, options: Mapping[str, Any], outputs: Any, targets: Any
) -> tuple[scores.Scored, list[str]]:
    """Also returns the names of the user's own scores."""
    classes = options.get("classes") or found.record.get("classes") or []
    arrays = found.as_array(outputs), found.as_array(targets)
    scored = scores.standard(*arrays, classes, logits=found.gives_logits)
    if (loss := found.own_loss(outputs, targets)) is not None:
        scored.scores["loss"] = loss
    metrics = (
        usercode.resolve(options["metrics"]) if options.get("metrics") else found.own_metrics()
    )
    own = scores.of_user(metrics, outputs, targets) if metrics else {}
    scored.scores.update(own)
    return scored, list(own)


def _has_nan(outputs: Array) -> bool:
    return outputs.dtype.kind == "f" and bool(numpy.isnan(outputs).any())

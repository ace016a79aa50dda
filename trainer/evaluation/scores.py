"""Computes the built-in scores of each task, and calls the user's metric function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.models.results import ConfusionMatrix
from kfp_trainjob.contract.util import formatting
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import score_limits, task
from kfp_trainjob.trainer.evaluation.metrics import Confusion, Labels, Mean, Metric, Ranking
from kfp_trainjob.trainer.evaluation.task import DetectedTask, Form

# It takes all outputs and targets in the framework's types, and returns a number or a dict.
MetricFunction = Callable[..., Any]

_MIN_PROBABILITY = 1e-12
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 4096, 2**22


@dataclass
class Scored:
    scores: dict[str, float] = field(default_factory=dict)
    confusion: ConfusionMatrix | None = None
    classes: list[str] = field(default_factory=list)


class Scorer:
    """Accumulates the built-in metrics of one detected task."""

    def __init__(self, detected: DetectedTask, classes: Sequence[str]) -> None:
        self._detected, self._names = detected, _names(detected, classes)
        self._labels = numpy.array(detected.labels, int)
        self.metrics: dict[str, Metric] = {}

    def update(self, outputs: Array, targets: Array) -> "Scorer":
        if self._detected.task != "custom":
            feed = getattr(self, f"_feed_{self._detected.task}")
            feed(task.as_columns(outputs), task.as_columns(targets))
        return self

    def merge(self, other: "Scorer") -> "Scorer":
        for name, metric in other.metrics.items():
            if self.metrics.setdefault(name, metric) is not metric:
                self.metrics[name].merge(metric)
        return self

    def compute(self) -> Scored:
        scored = Scored(classes=self._names)
        for metric in self.metrics.values():
            scored.scores |= metric.compute()
            if isinstance(metric, Confusion) and metric.matrix.size:
                matrix = metric.matrix.tolist()
                scored.confusion = ConfusionMatrix(classes=self._names, matrix=matrix)
        return scored

    def _feed_mean(self, name: str, values: Array) -> None:
        self.metrics.setdefault(name, Mean(name)).update(values, values)

    def _feed_regression(self, outputs: Array, targets: Array) -> None:
        errors = outputs.astype(float).ravel() - targets.astype(float).ravel()
        self._feed_mean("loss", numpy.square(errors))
        self._feed_mean("mae", abs(errors))

    def _feed_multiclass(self, outputs: Array, targets: Array) -> None:
        labels, form = task.labels_of(targets).clip(0), self._detected.form
        if form in (Form.LOGITS, Form.PROBABILITIES):
            log_probs = log_probabilities(outputs, form)
            self._feed_mean("loss", -log_probs[numpy.arange(len(labels)), labels])
        predicted = predicted_classes(outputs, self._detected)
        if len(self._labels):
            predicted, labels = self._labels.searchsorted([predicted, labels])
        confusion = Confusion(self._names, is_binary=self._detected.task == "binary")
        self.metrics.setdefault("classes", confusion).update(predicted, labels)

    def _feed_binary(self, outputs: Array, targets: Array) -> None:
        self._feed_multiclass(outputs, targets)
        if self._detected.form is not Form.LABELS:
            # Rank by the logits, since their probabilities would round large ones to a tie.
            ranks = numpy.diff(outputs.astype(float)) if outputs.shape[1] == 2 else outputs
            positives = task.labels_of(targets)[:, None] > 0
            self.metrics.setdefault("ranking", Ranking()).update(ranks, positives)

    def _feed_multilabel(self, outputs: Array, targets: Array) -> None:
        form, positives = self._detected.form, targets > 0
        if form is not Form.LABELS:
            if_negative, if_positive = log_probabilities(outputs.reshape(-1, 1), form).T
            self._feed_mean("loss", -numpy.where(positives.ravel(), if_positive, if_negative))
        predicted = _is_positive(outputs, form)
        self.metrics.setdefault("labels", Labels(self._names)).update(predicted, positives)
        if form is not Form.LABELS:
            self.metrics.setdefault("ranking", Ranking()).update(outputs, positives)


def built_in(
    detected: DetectedTask, outputs: Array, targets: Array, classes: Sequence[str]
) -> Scored:
    """Return the built-in scores. It works in chunks, so that the float64 copies stay small."""
    scorer = Scorer(detected, classes)
    if detected.task != "custom":
        step = min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(outputs[:1].size, 1) or 1)
        for start in range(0, len(targets), step):
            scorer.update(outputs[start : start + step], targets[start : start + step])
    return scorer.compute()


def predicted_classes(outputs: Array, detected: DetectedTask) -> Array:
    """Return each example's predicted class, in a binary or a multiclass task."""
    if outputs.shape[1] > 1:
        return numpy.asarray(outputs.argmax(1))
    is_label = detected.task == "multiclass"
    return (outputs if is_label else _is_positive(outputs, detected.form))[:, 0].astype(int)


def log_probabilities(outputs: Array, form: Form) -> Array:
    """Return log-probabilities for each class. A single output column stands for two classes."""
    values = outputs.astype(float)
    if form is not Form.LOGITS:
        values = numpy.hstack([1 - values, values]) if values.shape[1] == 1 else values
        values = numpy.log(values.clip(_MIN_PROBABILITY))
    elif values.shape[1] == 1:
        values = numpy.hstack([numpy.zeros_like(values), values])
    with numpy.errstate(all="ignore"):
        values = values - values.max(1, keepdims=True)
        return numpy.asarray(values - numpy.log(numpy.exp(values).sum(1, keepdims=True)))


def main_score(
    detected: DetectedTask, user_metrics: Iterable[str], scores: Mapping[str, float]
) -> str | None:
    """Return the name of the default main score, or None if there is no score to choose."""
    usual = ["accuracy"] if detected.task in ("binary", "multiclass") else []
    last = ["macro_f1"] if detected.task == "multilabel" else []
    return next((name for name in (*usual, *user_metrics, *last, "loss") if name in scores), None)


def user_defined(
    function: MetricFunction, outputs: object, targets: object, classes: int = 0
) -> dict[str, float]:
    """Return the scores of the user's metric function, within the limits for this many classes."""
    result, name = function(outputs, targets), getattr(function, "__name__", "")
    if not isinstance(result, Mapping):
        result = {name if name.isidentifier() else "metric": result}
    shape: Sequence[int] = getattr(outputs, "shape", ())
    score_limits.check(result, max(classes, shape[-1] if len(shape) > 1 else 0))
    try:
        return {str(key): float(value) for key, value in result.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The metric function gave something other than numbers: {error}.",
            fix="Return a number, or a flat dict of numbers.",
        ) from error


def format_overall(score_values: Mapping[str, float]) -> str:
    """Format the scores that are not those of a single class."""
    overall = ((name, value) for name, value in score_values.items() if "/" not in name)
    return ", ".join(f"{name} {formatting.metric(value)}" for name, value in overall)


def _is_positive(outputs: Array, form: Form) -> Array:
    return outputs > (0.5 if form is Form.PROBABILITIES else 0)


def _names(detected: DetectedTask, classes: Sequence[str]) -> list[str]:
    if not detected.width:
        return []
    if detected.labels:
        return list(map(str, detected.labels))
    if classes and (len(classes) != detected.width or len(set(classes)) != detected.width):
        raise UsageError(
            f"The model has {detected.width} classes, and {len(set(classes))} different names "
            "are given.",
            fix="Give one name for each of the model's outputs, in their order.",
        )
    return list(classes) or [str(index) for index in range(detected.width)]

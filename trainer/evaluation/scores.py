"""The scores of a task: which metrics it has, and what each of them is given."""

import functools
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

_LEAST_CHANCE = 1e-12
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 4096, 2**22


@dataclass
class Scored:
    scores: dict[str, float] = field(default_factory=dict)
    confusion: ConfusionMatrix | None = None
    classes: list[str] = field(default_factory=list)


class Scorer:
    """The built-in metrics of one reading of a model's outputs."""

    def __init__(self, detected: DetectedTask, classes: Sequence[str]) -> None:
        self._detected, self._names = detected, _names(detected, classes)
        self._labels = numpy.array(detected.labels, int)
        self._metrics: dict[str, Metric] = {}

    def update(self, outputs: Array, targets: Array) -> "Scorer":
        if self._detected.task != "custom":
            feed = getattr(self, f"_feed_{self._detected.task}")
            feed(task.as_columns(outputs), task.as_columns(targets))
        return self

    def merge(self, other: "Scorer") -> "Scorer":
        for name, metric in other._metrics.items():
            if self._metrics.setdefault(name, metric) is not metric:
                self._metrics[name].merge(metric)
        return self

    def compute(self) -> Scored:
        scored = Scored(classes=self._names)
        for metric in self._metrics.values():
            scored.scores |= metric.compute()
            if isinstance(metric, Confusion) and metric.matrix.size:
                scored.confusion = ConfusionMatrix(
                    classes=self._names, matrix=metric.matrix.tolist()
                )
        return scored

    def _feed(self, name: str, new: Callable[[], Metric], first: Array, second: Array) -> None:
        if name not in self._metrics:
            self._metrics[name] = new()
        self._metrics[name].update(first, second)

    def _feed_mean(self, name: str, values: Array) -> None:
        self._feed(name, functools.partial(Mean, name), values, values)

    def _feed_regression(self, outputs: Array, targets: Array) -> None:
        errors = outputs.astype(float).ravel() - targets.astype(float).ravel()
        self._feed_mean("loss", numpy.square(errors))
        self._feed_mean("mae", abs(errors))

    def _feed_multiclass(self, outputs: Array, targets: Array) -> None:
        labels, form = task.labels_of(targets).clip(0), self._detected.form
        if form in (Form.LOGITS, Form.PROBABILITIES):
            self._feed_mean(
                "loss", -log_probabilities(outputs, form)[numpy.arange(len(labels)), labels]
            )
        new = functools.partial(Confusion, self._names, is_binary=self._detected.task == "binary")
        predicted = predicted_classes(outputs, self._detected)
        if len(self._labels):
            predicted, labels = self._labels.searchsorted([predicted, labels])
        self._feed("classes", new, predicted, labels)

    def _feed_binary(self, outputs: Array, targets: Array) -> None:
        self._feed_multiclass(outputs, targets)
        if self._detected.form is not Form.LABELS:
            # Not the probabilities of logits, which would round the large ones to a tie.
            ranks = numpy.diff(outputs.astype(float)) if outputs.shape[1] == 2 else outputs
            self._feed("ranking", Ranking, ranks, task.labels_of(targets)[:, None] > 0)

    def _feed_multilabel(self, outputs: Array, targets: Array) -> None:
        form, answers = self._detected.form, targets > 0
        if form is not Form.LABELS:
            chances = log_probabilities(outputs.reshape(-1, 1), form)
            self._feed_mean("loss", -numpy.where(answers.ravel(), chances[:, 1], chances[:, 0]))
        new = functools.partial(Labels, self._names)
        self._feed("labels", new, _says_yes(outputs, form), answers)
        if form is not Form.LABELS:
            self._feed("ranking", Ranking, outputs, answers)


def built_in(
    detected: DetectedTask, outputs: Array, targets: Array, classes: Sequence[str]
) -> Scored:
    """Score a part at a time, so that the float64 copies stay small."""
    scorer = Scorer(detected, classes)
    if detected.task != "custom":
        step = min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(outputs[:1].size, 1) or 1)
        for start in range(0, len(targets), step):
            scorer.update(outputs[start : start + step], targets[start : start + step])
    return scorer.compute()


def predicted_classes(outputs: Array, detected: DetectedTask) -> Array:
    """Return each example's class, of a binary or a multiclass task."""
    if outputs.shape[1] > 1:
        return numpy.asarray(outputs.argmax(1))
    is_label = detected.task == "multiclass"
    return (outputs if is_label else _says_yes(outputs, detected.form))[:, 0].astype(int)


def log_probabilities(outputs: Array, form: Form) -> Array:
    """Return log-probabilities with a column for each class. One column stands for two."""
    values = outputs.astype(float)
    if form is not Form.LOGITS:
        values = numpy.hstack([1 - values, values]) if values.shape[1] == 1 else values
        values = numpy.log(values.clip(_LEAST_CHANCE))
    elif values.shape[1] == 1:
        values = numpy.hstack([numpy.zeros_like(values), values])
    with numpy.errstate(all="ignore"):
        values = values - values.max(1, keepdims=True)
        return numpy.asarray(values - numpy.log(numpy.exp(values).sum(1, keepdims=True)))


def main_score(
    detected: DetectedTask, own: Iterable[str], scores: Mapping[str, float]
) -> str | None:
    """`own` has the names of the user's metrics."""
    usual = ["accuracy"] if detected.task in ("binary", "multiclass") else []
    last = ["macro_f1"] if detected.task == "multilabel" else []
    return next((name for name in (*usual, *own, *last, "loss") if name in scores), None)


def user_defined(
    function: Callable[[Any, Any], Any], outputs: Any, targets: Any, classes: int = 0
) -> dict[str, float]:
    """Return the user's scores. They may be more for more classes, or for wider outputs."""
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
    return ", ".join(
        f"{name} {formatting.metric(value)}"
        for name, value in score_values.items()
        if "/" not in name
    )


def _says_yes(outputs: Array, form: Form) -> Array:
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

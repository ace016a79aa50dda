"""The built-in metrics. Each is updated with batches, merged with others, and then computed.

None of them guesses: `task.detect` has already decided what the outputs are.
"""

import abc
import math
from collections.abc import Sequence

import numpy

from kfp_trainjob.trainer.data.arrays import Array

# The scores must fit in the next step's 128 KiB of arguments, and a larger matrix is unreadable.
MAX_LISTED_CLASSES = 100


class Metric(abc.ABC):
    """Each public attribute is a sum or a list, so two metrics merge by adding them."""

    @abc.abstractmethod
    def update(self, predictions: Array, targets: Array) -> None: ...

    @abc.abstractmethod
    def compute(self) -> dict[str, float]: ...

    def merge(self, other: "Metric") -> None:
        for name, value in vars(other).items():
            if not name.startswith("_"):
                setattr(self, name, getattr(self, name) + value)


class Mean(Metric):
    """The mean of values that the caller has computed, such as each example's loss."""

    def __init__(self, name: str) -> None:
        self._name, self.total, self.count = name, 0.0, 0

    def update(self, predictions: Array, targets: Array) -> None:
        self.total += float(predictions.sum(dtype=float))
        self.count += predictions.size

    def compute(self) -> dict[str, float]:
        return {self._name: self.total / self.count}


class Confusion(Metric):
    """Accuracy and F1, from predicted and true class indexes."""

    def __init__(self, names: Sequence[str], *, is_binary: bool = False) -> None:
        self._names, self._is_binary = list(names), is_binary
        self.correct, self.support, self.predicted = numpy.zeros((3, len(names)))
        side = len(names) if len(names) <= MAX_LISTED_CLASSES else 0
        self.matrix = numpy.zeros((side, side), int)  # Rows are true classes.

    def update(self, predictions: Array, targets: Array) -> None:
        width = len(self._names)
        self.correct += numpy.bincount(targets[predictions == targets], minlength=width)
        self.support += numpy.bincount(targets, minlength=width)
        self.predicted += numpy.bincount(predictions, minlength=width)
        if self.matrix.size:
            numpy.add.at(self.matrix, (targets, predictions), 1)

    def compute(self) -> dict[str, float]:
        scores = {"accuracy": float(self.correct.sum() / self.support.sum())}
        if self._is_binary:
            scores["f1"] = float(_f1(self.correct, self.support, self.predicted)[1])
        return scores | _by_class(self._names, self.correct, self.support, self.predicted)


class Labels(Metric):
    """Accuracy and F1 where an example has any number of labels. Both sides are boolean."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.exact, self.count = list(names), 0, 0
        self.correct, self.support, self.predicted = numpy.zeros((3, len(names)))

    def update(self, predictions: Array, targets: Array) -> None:
        self.exact += int((predictions == targets).all(1).sum())
        self.count += len(targets)
        self.correct += (predictions & targets).sum(0)
        self.support += targets.sum(0)
        self.predicted += predictions.sum(0)

    def compute(self) -> dict[str, float]:
        counts = self.correct, self.support, self.predicted
        micro = float(_f1(*(each.sum() for each in counts)))
        overall = {"accuracy": self.exact / self.count, "micro_f1": micro}
        return overall | _by_class(self._names, *counts)


class Ranking(Metric):
    """Exact ROC AUC and average precision, as the mean over the columns that have both classes.

    It keeps every score, since no smaller summary gives the exact values.
    """

    def __init__(self) -> None:
        self.scores: list[Array] = []
        self.positives: list[Array] = []

    def update(self, predictions: Array, targets: Array) -> None:
        self.scores.append(predictions)
        self.positives.append(targets)

    def compute(self) -> dict[str, float]:
        scores, positives = (numpy.concatenate(each).T for each in (self.scores, self.positives))
        areas = [_areas(s, a) for s, a in zip(scores, positives, strict=True) if a.any() != a.all()]
        means = numpy.mean(areas, 0).tolist() if areas else [math.nan, math.nan]
        return dict(zip(("roc_auc", "average_precision"), means, strict=True))


def _areas(scores: Array, positives: Array) -> tuple[float, float]:
    order = numpy.argsort(scores, kind="stable")[::-1]
    # Examples with one score pass the threshold together.
    ends = numpy.append(numpy.flatnonzero(scores[order][1:] != scores[order][:-1]), len(order) - 1)
    hits = positives[order].cumsum()[ends].astype(float)
    recall, misses = hits / hits[-1], ends + 1 - hits
    gained = numpy.diff(recall, prepend=0)
    auc = (numpy.diff(misses, prepend=0) * (recall - gained / 2)).sum() / misses[-1]
    return float(auc), float((gained * hits / (ends + 1)).sum())


def _f1(correct: Array, support: Array, predicted: Array) -> Array:
    return numpy.asarray(2 * correct / numpy.maximum(support + predicted, 1))


def _by_class(
    names: list[str], correct: Array, support: Array, predicted: Array
) -> dict[str, float]:
    f1 = _f1(correct, support, predicted)
    # A class that is neither in the data nor predicted has no F1.
    present = f1[support + predicted > 0]
    scores = {"macro_f1": float(present.mean()) if len(present) else math.nan}
    rows = {"precision": correct / predicted.clip(1), "recall": correct / support.clip(1)}
    rows |= {"f1": f1, "support": support}
    for index, name in enumerate(names if len(names) <= MAX_LISTED_CLASSES else []):
        scores |= {f"{key}/{name}": float(row[index]) for key, row in rows.items()}
    return scores

"""Detects the task and the form of a model's outputs from the evidence, or refuses to guess."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation.metrics import MAX_LISTED_CLASSES

_SET_TASK = 'Set task=, or pass metrics= with task="custom".'


class Form(enum.Enum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    RANKS = "class scores"  # The largest is the prediction, but no loss can be computed.
    LABELS = "predicted labels"
    VALUES = "values"


class LossKind(enum.Enum):
    """The kind of a well-known loss that was given the model's outputs as they are."""

    CLASSES = enum.auto()
    BINARY_LOGITS = enum.auto()
    BINARY_PROBABILITIES = enum.auto()
    DISTANCE = enum.auto()


@dataclass(frozen=True)
class Evidence:
    """What is known about the task besides the values of the outputs and targets."""

    task: str = ""
    probabilities: bool | None = None
    classes: int = 0  # The number of class names, or 0 if they are unknown.
    loss: LossKind | None = None
    # Whether the model ends in a sigmoid or a softmax (True) or in a linear layer (False).
    outputs_probabilities: Callable[[], bool | None] = lambda: None
    has_user_scores: bool = False  # The user's metrics or loss can score it without a task.


@dataclass(frozen=True)
class DetectedTask:
    task: str
    form: Form = Form.VALUES
    width: int = 0  # The number of classes.
    why: str = ""  # For a custom task, why no built-in task was detected.
    # If predicted labels are too many to list, such as ids in millions, these are the used ones.
    labels: tuple[int, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        if self.task == "custom":
            return f"The task is custom. {self.why}".rstrip()
        return f"The task is {self.task}, and the outputs are {self.form.value}."


class _Ambiguous(UsageError):
    """The values fit no built-in task, or fit several that would give different scores."""


def detect(outputs: Array, targets: Array, evidence: Evidence) -> DetectedTask:
    """Detect the task from all outputs and targets, so that the batch size decides nothing."""
    if evidence.task == "custom":
        return DetectedTask("custom")
    try:
        outputs, targets = as_columns(outputs), as_columns(targets)
        task = evidence.task or _task(outputs, targets, evidence)
        if not are_numbers(outputs, targets):
            raise _shape_error(outputs, targets, task)
        return _DETECTORS[task](outputs, targets, evidence)
    except _Ambiguous as error:
        if evidence.task or not evidence.has_user_scores:
            raise UsageError(error.message, fix=error.fix) from None
        return DetectedTask("custom", why=f"{error.message} {error.fix}")


def as_columns(values: Array) -> Array:
    """Reshape an array with one value per example to (examples, 1), and leave others unchanged."""
    return values.reshape(-1, 1) if values.ndim and values.size == len(values) else values


def labels_of(targets: Array) -> Array:
    """Return class indexes, from targets that are indexes or one-hot rows."""
    targets = as_columns(targets)
    return (targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0]).astype(int)


def _task(outputs: Array, targets: Array, evidence: Evidence) -> str:
    if not are_numbers(outputs, targets):
        raise _shape_error(outputs, targets)
    if evidence.loss is LossKind.DISTANCE:
        return "regression"
    if outputs.shape[1:] == targets.shape[1:] == (1,):
        return _task_of_one_column(outputs, targets, evidence)
    if outputs.ndim == 2 and targets.shape[1:] == (1,) and _is_integral(targets):
        return "multiclass"
    if outputs.size != targets.size:
        raise _shape_error(outputs, targets)
    is_flat = outputs.ndim == 2 and outputs.shape == targets.shape
    if is_flat and _is_among(targets, 0, 1):
        is_binary_loss = evidence.loss in (LossKind.BINARY_LOGITS, LossKind.BINARY_PROBABILITIES)
        return "multiclass" if _sums_to_one(targets) and not is_binary_loss else "multilabel"
    if evidence.loss or _is_among(targets, 0, 1) or (is_flat and _sums_to_one(targets)):
        raise _Ambiguous(
            f"Targets of shape {list(targets.shape)} look like soft labels or masks, which no "
            "built-in metric scores.",
            fix=_SET_TASK,
        )
    return "regression"


def _task_of_one_column(outputs: Array, targets: Array, evidence: Evidence) -> str:
    if evidence.classes > 2 and _is_integral(targets) and _is_integral(outputs):
        return "multiclass"  # Even if the data has only the first two of them.
    if _is_among(targets, 0, 1) and not _counts_beyond_one(outputs):
        return "binary"
    if _is_among(targets, -1, 1):
        return "binary"
    if _is_integral(targets) and _is_integral(outputs) and _are_labels(outputs, targets, evidence):
        return "multiclass"
    values = numpy.unique(targets)
    if evidence.loss or (len(values) == 2 and len(targets) >= 10 and _is_integral(values)):
        raise _Ambiguous(
            f"The model has one output, and the targets run from {values[0]:g} to {values[-1]:g}. "
            "They may be labels or amounts.",
            fix='Give labels as 0 and 1, or set task="regression".',
        )
    return "regression"


def _regression(outputs: Array, targets: Array, evidence: Evidence) -> DetectedTask:
    if outputs.squeeze().shape != targets.squeeze().shape and 2 not in (outputs.ndim, targets.ndim):
        raise _shape_error(outputs, targets, "regression")
    if outputs.size != targets.size:
        raise _shape_error(outputs, targets, "regression")
    return DetectedTask("regression")


def _multiclass(outputs: Array, targets: Array, evidence: Evidence) -> DetectedTask:
    is_one_hot = targets.shape[1] > 1 and _is_among(targets, 0, 1) and _sums_to_one(targets)
    is_index = targets.shape[1:] == (1,) and _is_integral(targets)
    if outputs.ndim != 2 or not (is_one_hot or is_index):
        raise _shape_error(outputs, targets, "multiclass")
    labels, width = labels_of(targets), outputs.shape[1]
    if width == 1 and _is_integral(outputs):
        both = numpy.append(labels, outputs.astype(int))
        width = evidence.classes or int(both.max()) + 1
        _check_range(both, width, UsageError)
        is_listed = evidence.classes or width <= MAX_LISTED_CLASSES
        occurring = () if is_listed else tuple(numpy.unique(both).tolist())
        return DetectedTask("multiclass", Form.LABELS, width, labels=occurring)
    if width == 1:
        raise _shape_error(outputs, targets, "multiclass")
    is_probability = _is_in_unit_range(outputs) and _sums_to_one(outputs)
    is_known = evidence.task or evidence.loss is LossKind.CLASSES or is_probability
    _check_range(labels, width, UsageError if is_known else _Ambiguous)
    if evidence.classes not in (0, width):
        raise (UsageError if is_known else _Ambiguous)(
            f"The model has {width} outputs, and classes has {evidence.classes} names.",
            fix="Give one name for each of the model's outputs, in their order.",
        )
    has_spare_columns = not evidence.classes and labels.max() + 1 < width and not is_one_hot
    if has_spare_columns and not is_known and _mean_recall(outputs.argmax(1), labels) <= 0.6:
        raise _Ambiguous(
            f"The model has {width} outputs for labels up to {labels.max()}, and its largest "
            "output does not follow the label. They may be embeddings.",
            fix='If they are class scores, set task="multiclass" or classes=. Else pass metrics=.',
        )
    may_be_probability = _is_in_unit_range(outputs) or evidence.probabilities
    if evidence.probabilities is False or not may_be_probability:
        return DetectedTask("multiclass", Form.LOGITS, width)
    if is_probability:
        return DetectedTask("multiclass", Form.PROBABILITIES, width)
    _check_probabilities(outputs, evidence)
    is_linear = not evidence.probabilities and evidence.outputs_probabilities() is False
    return DetectedTask("multiclass", Form.LOGITS if is_linear else Form.RANKS, width)


def _binary(outputs: Array, targets: Array, evidence: Evidence) -> DetectedTask:
    if outputs.shape[1:] == (2,):
        return DetectedTask("binary", _multiclass(outputs, targets, evidence).form, 2)
    is_coded = _is_among(targets, 0, 1) or _is_among(targets, -1, 1)
    if not (outputs.shape[1:] == targets.shape[1:] == (1,) and is_coded):
        raise _shape_error(outputs, targets, "binary")
    return DetectedTask("binary", _binary_form(outputs, targets, evidence), 2)


def _multilabel(outputs: Array, targets: Array, evidence: Evidence) -> DetectedTask:
    if not (outputs.ndim == 2 and outputs.shape == targets.shape and _is_among(targets, 0, 1)):
        raise _shape_error(outputs, targets, "multilabel")
    return DetectedTask("multilabel", _binary_form(outputs, targets, evidence), outputs.shape[1])


def _binary_form(outputs: Array, targets: Array, evidence: Evidence) -> Form:
    """Return the form of binary outputs. Logits are positive above 0, probabilities above 0.5."""
    if outputs.dtype.kind != "f" and (_is_among(outputs, 0, 1) or _is_among(outputs, -1, 1)):
        return Form.LABELS
    by_loss = {LossKind.BINARY_LOGITS: False, LossKind.BINARY_PROBABILITIES: True, None: None}
    if (stated := evidence.probabilities) is None:
        stated = by_loss.get(evidence.loss)
    if stated is not None:
        _check_probabilities(outputs, evidence)
        return Form.PROBABILITIES if stated else Form.LOGITS
    is_probability = _is_in_unit_range(outputs)
    outputs_probabilities = evidence.outputs_probabilities() if is_probability else False
    # Logits that span this much of 0..1, or come this close to 0, would also fall outside it.
    is_spread = is_probability and (numpy.ptp(outputs) >= 0.25 or outputs.min() < 0.01)
    if outputs_probabilities or (outputs_probabilities is None and is_spread):
        return Form.PROBABILITIES
    if outputs_probabilities is None or _estimates_its_targets(outputs, targets):
        raise _Ambiguous(
            f"The outputs run from {outputs.min():.3g} to {outputs.max():.3g}, and may be logits "
            "or probabilities. The two give different scores.",
            fix="Set probabilities= to True or False.",
        )
    return Form.LOGITS


def _estimates_its_targets(outputs: Array, targets: Array) -> bool:
    """Detect a linear output that was fitted to 0 and 1, and so is positive above 0.5."""
    if targets.min() < 0 or outputs.min() < -1 or outputs.max() > 2:
        return False
    at_zero, at_half = (((outputs > edge) == (targets > 0)).mean() for edge in (0, 0.5))
    return bool(abs(outputs.mean() - targets.mean()) < 0.1 and at_half > at_zero + 0.05)


def _check_probabilities(outputs: Array, evidence: Evidence) -> None:
    """Allow a small overshoot, as from a linear estimate, but refuse the range of logits."""
    if evidence.probabilities and (outputs.min() < -1 or outputs.max() > 2):
        raise UsageError(
            f"probabilities is True, and the outputs run from {outputs.min():.3g} to "
            f"{outputs.max():.3g}.",
            fix="If they are logits, set it to False or leave it out.",
        )


def _check_range(labels: Array, width: int, kind: type[UsageError]) -> None:
    if labels.min() < 0 or labels.max() >= width:
        raise kind(
            f"The labels run from {labels.min()} to {labels.max()}, and the model has "
            f"{width} classes or outputs.",
            fix=f"Number the classes from 0 to {width - 1}. If they are no classes, pass metrics= "
            'with task="custom".',
        )


def _shape_error(outputs: Array, targets: Array, task: str = "") -> _Ambiguous:
    shapes = [f"{each.dtype} of shape {list(each.shape)}" for each in (outputs, targets)]
    return _Ambiguous(
        f"The outputs are {shapes[0]} and the targets {shapes[1]}, which fit "
        f"{f'no {task} task' if task else 'no built-in task'}.",
        fix=_SET_TASK,
    )


def _are_labels(outputs: Array, targets: Array, evidence: Evidence) -> bool:
    """Class labels are few and leave no wide gaps, unlike integer prices or counts."""
    values = numpy.unique(numpy.append(outputs, targets))
    is_dense = 2 * len(values) > values[-1] and len(values) <= max(20, len(targets) // 2)
    return bool(values[0] >= 0 and (evidence.classes or is_dense))


def _counts_beyond_one(outputs: Array) -> bool:
    """Return whether the outputs are predicted labels of more than the targets' two classes."""
    return bool(outputs.dtype.kind in "iu" and outputs.min() >= 0 and outputs.max() > 1)


def _mean_recall(predicted: Array, labels: Array) -> float:
    support = numpy.bincount(labels)
    correct = numpy.bincount(labels, predicted == labels)
    return float((correct[support > 0] / support[support > 0]).mean())


def are_numbers(outputs: Array, targets: Array) -> bool:
    kinds = {outputs.dtype.kind, targets.dtype.kind}
    return kinds <= set("fiub") and outputs.shape[:1] == targets.shape[:1] != ()


def _is_integral(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values % 1 == 0).all())


def _is_among(values: Array, *allowed: int) -> bool:
    return bool(numpy.isin(values, allowed).all())


def _is_in_unit_range(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _sums_to_one(values: Array) -> bool:
    return bool(values.min() >= 0 and numpy.allclose(values.sum(1, dtype=float), 1, atol=1e-2))


_DETECTORS = {
    "regression": _regression,
    "multiclass": _multiclass,
    "binary": _binary,
    "multilabel": _multilabel,
}

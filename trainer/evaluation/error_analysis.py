"""Keeps the examples that a classifier gets most wrong, for the report."""

import base64
import importlib.util
import io
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy

from kfp_trainjob.contract.models.results import Mistake
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import scores, task
from kfp_trainjob.trainer.evaluation.task import DetectedTask, Form

_MAX_MISTAKES, _THUMBNAIL_SIDE = 24, 96


@dataclass(frozen=True)
class _Candidate:
    loss: float
    index: int
    label: int
    outputs: Array
    example: Array


class WorstErrors:
    """Keeps candidates batch by batch, since the task is detected only after the last batch."""

    def __init__(self) -> None:
        # With one output, keep both its lowest values for label 1 and its highest for label 0.
        self._candidates: dict[int, list[_Candidate]] = {0: [], 1: []}

    def add(self, start: int, inputs: Array, outputs: Array, targets: Array) -> None:
        """Consider a batch whose first example has the index `start`."""
        outputs, targets = task.as_columns(outputs), task.as_columns(targets)
        if not task.are_numbers(outputs, targets) or inputs.shape[:1] != outputs.shape[:1]:
            return
        if (outputs.ndim, targets.ndim) != (2, 2):
            return
        labels = task.labels_of(numpy.nan_to_num(targets)).clip(0, max(outputs.shape[1] - 1, 1))
        loss = -scores.log_probabilities(outputs, Form.LOGITS)[numpy.arange(len(labels)), labels]
        has_one_output = outputs.shape[1] == 1
        groups = labels if has_one_output else numpy.where(outputs.argmax(1) == labels, -1, 0)
        for group, kept in self._candidates.items():
            floor = kept[-1].loss if len(kept) == _MAX_MISTAKES else 0
            rows = numpy.flatnonzero((groups == group) & (loss > floor))
            for row in rows[numpy.argsort(-loss[rows], kind="stable")][:_MAX_MISTAKES].tolist():
                copies = numpy.array(outputs[row]), numpy.array(inputs[row])
                kept.append(_Candidate(float(loss[row]), start + row, int(labels[row]), *copies))
            kept[:] = sorted(kept, key=lambda each: -each.loss)[:_MAX_MISTAKES]

    def worst(
        self, detected: DetectedTask, classes: Sequence[str], scored: Container[int]
    ) -> list[Mistake]:
        """Return the worst mistakes among the examples whose indexes are in `scored`."""
        if detected.task not in ("binary", "multiclass") or detected.form is Form.LABELS:
            return []
        found = []
        for each in (each for kept in self._candidates.values() for each in kept):
            outputs = each.outputs[None]
            predicted = int(scores.predicted_classes(outputs, detected)[0])
            chances = numpy.exp(scores.log_probabilities(outputs, detected.form)[0])
            if predicted != each.label and each.index in scored:
                found.append((chances[each.label], each.index, predicted, chances.max(), each))
        return [
            Mistake(
                index=index,
                label=classes[each.label],
                predicted=classes[predicted],
                confidence=float(confidence),
                png=_thumbnail(each.example),
            )
            for _, index, predicted, confidence, each in sorted(found)[:_MAX_MISTAKES]
        ]


def _thumbnail(example: Array) -> str | None:
    """Return a PNG in base64, or None if the example does not look like an image."""
    pixels = example[None] if example.ndim == 2 else example
    if pixels.ndim != 3 or pixels.dtype.kind not in "fiu" or not importlib.util.find_spec("PIL"):
        return None
    if pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4) or min(pixels.shape[:2]) < 4:
        return None
    from PIL import Image

    pixels = numpy.nan_to_num(pixels[..., :3].astype(float), posinf=0, neginf=0)
    if pixels.min() < 0 or pixels.max() > 1:  # They are normalised, or in 0..255.
        pixels = (pixels - pixels.min()) / max(pixels.max() - pixels.min(), 1e-9)
    image = Image.fromarray((pixels * 255).round().astype(numpy.uint8).squeeze())
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()

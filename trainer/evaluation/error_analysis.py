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

_MISTAKES, _SIDE = 24, 96


@dataclass(frozen=True)
class _Suspect:
    badness: float
    index: int
    label: int
    outputs: Array
    example: Array


class WorstErrors:
    """What the outputs are is known only after the last batch, so it keeps suspects until then."""

    def __init__(self) -> None:
        # Of a lone output, the lowest for label 1 and the highest for label 0 are both suspect.
        self._suspects: dict[int, list[_Suspect]] = {0: [], 1: []}

    def add(self, start: int, inputs: Array, outputs: Array, targets: Array) -> None:
        """`start` is the index of the batch's first example."""
        outputs, targets = task.as_columns(outputs), task.as_columns(targets)
        kinds, sizes = (
            {outputs.dtype.kind, targets.dtype.kind},
            {inputs.shape[:1], targets.shape[:1]},
        )
        if (
            kinds - set("fiub")
            or (outputs.ndim, targets.ndim) != (2, 2)
            or sizes != {outputs.shape[:1]}
        ):
            return
        labels = task.labels_of(numpy.nan_to_num(targets)).clip(0, max(outputs.shape[1] - 1, 1))
        badness = -scores.log_probabilities(outputs, Form.LOGITS)[numpy.arange(len(labels)), labels]
        is_lone = outputs.shape[1] == 1
        sides = labels if is_lone else numpy.where(outputs.argmax(1) == labels, -1, 0)
        for side, kept in self._suspects.items():
            floor = kept[-1].badness if len(kept) == _MISTAKES else 0
            rows = numpy.flatnonzero((sides == side) & (badness > floor))
            for row in rows[numpy.argsort(-badness[rows], kind="stable")][:_MISTAKES].tolist():
                copies = numpy.array(outputs[row]), numpy.array(inputs[row])
                kept.append(_Suspect(float(badness[row]), start + row, int(labels[row]), *copies))
            kept[:] = sorted(kept, key=lambda each: -each.badness)[:_MISTAKES]

    def worst(
        self, detected: DetectedTask, classes: Sequence[str], scored: Container[int]
    ) -> list[Mistake]:
        """`scored` has the indexes of the examples that were not left out."""
        if detected.task not in ("binary", "multiclass") or detected.form is Form.LABELS:
            return []
        found = []
        for each in (each for kept in self._suspects.values() for each in kept):
            predicted = int(scores.predicted_classes(each.outputs[None], detected)[0])
            chances = numpy.exp(scores.log_probabilities(each.outputs[None], detected.form)[0])
            if predicted != each.label and each.index in scored:
                found.append((chances[each.label], each.index, predicted, chances.max(), each))
        return [
            Mistake(
                index=index,
                label=classes[each.label],
                predicted=classes[predicted],
                confidence=float(confidence),
                png=_picture(each.example),
            )
            for _, index, predicted, confidence, each in sorted(found)[:_MISTAKES]
        ]


def _picture(example: Array) -> str | None:
    """As base64, if the example looks like an image."""
    pixels = example[None] if example.ndim == 2 else example
    if pixels.ndim != 3 or pixels.dtype.kind not in "fiu" or not importlib.util.find_spec("PIL"):
        return None
    if pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4) or min(pixels.shape[:2]) < 4:
        return None
    from PIL import Image

    pixels = numpy.nan_to_num(pixels[..., :3].astype(float), posinf=0, neginf=0)
    if pixels.min() < 0 or pixels.max() > 1:  # Normalised, or in 0..255.
        pixels = (pixels - pixels.min()) / max(pixels.max() - pixels.min(), 1e-9)
    image = Image.fromarray((pixels * 255).round().astype(numpy.uint8).squeeze())
    image.thumbnail((_SIDE, _SIDE))
    packed = io.BytesIO()
    image.save(packed, "PNG")
    return base64.b64encode(packed.getvalue()).decode()

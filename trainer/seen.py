"""What an evaluation keeps of its examples: their fingerprint, and the worst mistakes."""

import base64
import hashlib
import importlib.util
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from kfp_trainjob.trainer import scores
from kfp_trainjob.trainer.families.subject import Array

_MISTAKES, _SIDE = 24, 96


@dataclass(frozen=True)
class _Mistake:
    loss: float
    index: int
    label: int
    predicted: int
    confidence: float
    example: Array


class Seen:
    def __init__(self, *, logits: bool = True) -> None:
        self._logits = logits
        # One for each side, so that the batch size makes no difference.
        self._digests = hashlib.sha256(), hashlib.sha256()
        self._worst: list[_Mistake] = []
        self._count = 0

    def add(self, inputs: Array, outputs: Array, targets: Array) -> None:
        for digest, batch in zip(self._digests, (inputs, targets), strict=True):
            if batch.dtype.kind in "fiub":
                digest.update(numpy.ascontiguousarray(batch).reshape(-1).view(numpy.uint8).data)
            else:  # Text and objects, whose bytes are padding and addresses.
                digest.update("".join(f"{each!r}\0" for each in batch.ravel().tolist()).encode())
        if pair := scores.as_classification(outputs, targets, logits=self._logits):
            self._keep_worst(inputs, *pair)
        self._count += len(numpy.atleast_1d(targets))

    @property
    def fingerprint(self) -> str:
        both = b"".join(digest.digest() for digest in self._digests)
        return f"sha256:{hashlib.sha256(both).hexdigest()}"

    def mistakes(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        return [
            {
                "index": each.index,
                "label": classes[each.label],
                "predicted": classes[each.predicted],
                "confidence": each.confidence,
                "png": _picture(each.example),
            }
            for each in (self._worst if classes else [])
        ]

    def _keep_worst(self, inputs: Array, chances: Array, labels: Array) -> None:
        if inputs.shape[:1] != labels.shape or labels.min() < 0 or labels.max() >= chances.shape[1]:
            return
        losses, predicted = -chances[numpy.arange(len(labels)), labels], chances.argmax(1)
        floor = self._worst[-1].loss if len(self._worst) == _MISTAKES else 0
        rows = numpy.flatnonzero((predicted != labels) & (losses > floor))
        for row in rows[numpy.argsort(-losses[rows], kind="stable")][:_MISTAKES].tolist():
            where = self._count + row, int(labels[row]), int(predicted[row])
            sure = float(numpy.exp(chances[row].max()))
            self._worst.append(_Mistake(float(losses[row]), *where, sure, numpy.array(inputs[row])))
        self._worst = sorted(self._worst, key=lambda each: -each.loss)[:_MISTAKES]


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

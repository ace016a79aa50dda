"""What an evaluation keeps of its examples: their fingerprint, and the worst mistakes."""

import base64
import hashlib
import importlib.util
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.trainer import scores

_MISTAKES, _SIDE = 24, 96


@dataclass(frozen=True)
class _Mistake:
    loss: float
    index: int
    label: int
    predicted: int
    confidence: float
    example: Tensor


class Seen:
    def __init__(self) -> None:
        # One for each side, so that the batch size makes no difference.
        self._digests = hashlib.sha256(), hashlib.sha256()
        self._worst: list[_Mistake] = []
        self._count = 0

    def add(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> None:
        for digest, batch in zip(self._digests, (inputs, targets), strict=True):
            digest.update(batch.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        if outputs.dim() and targets.dim() and (pair := scores.as_classification(outputs, targets)):
            self._keep_worst(inputs, *pair)
        self._count += len(inputs)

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

    def _keep_worst(self, inputs: Tensor, logits: Tensor, labels: Tensor) -> None:
        if len(inputs) != len(labels) or labels.min() < 0 or labels.max() >= logits.shape[1]:
            return
        chances = logits.log_softmax(1)
        losses, (best, predicted) = -chances.gather(1, labels[:, None])[:, 0], chances.max(1)
        floor = self._worst[-1].loss if len(self._worst) == _MISTAKES else 0
        rows = ((predicted != labels) & (losses > floor)).nonzero()[:, 0]
        for row in rows[losses[rows].argsort(descending=True, stable=True)][:_MISTAKES].tolist():
            where = self._count + row, int(labels[row]), int(predicted[row])
            sure = float(best[row].exp())
            self._worst.append(_Mistake(float(losses[row]), *where, sure, inputs[row].clone()))
        self._worst = sorted(self._worst, key=lambda each: -each.loss)[:_MISTAKES]


def _picture(example: Tensor) -> str | None:
    """As base64, if the example looks like an image."""
    pixels = example[None] if example.dim() == 2 else example
    if pixels.dim() != 3 or importlib.util.find_spec("PIL") is None:
        return None
    if pixels.shape[0] in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4) or min(pixels.shape[:2]) < 4:
        return None
    from PIL import Image

    pixels = pixels[..., :3].float().nan_to_num(0, 0, 0)
    if pixels.min() < 0 or pixels.max() > 1:  # Normalised, or in 0..255.
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-9)
    image = Image.fromarray((pixels * 255).round().byte().squeeze(2).numpy())
    image.thumbnail((_SIDE, _SIDE))
    packed = io.BytesIO()
    image.save(packed, "PNG")
    return base64.b64encode(packed.getvalue()).decode()

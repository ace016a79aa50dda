"""Holds examples out by their own names, so that adding more moves none into training."""

import hashlib
import re
from typing import Any

import numpy
from numpy.typing import NDArray

TRAIN, VALIDATION, TEST = range(3)
PURPOSES = ("training", "validation", "testing")
SHARE = 0.1
_NAMES = ("train(ing)?", "val(id(ation)?)?|dev|eval", "test(ing)?")


def named(name: str) -> int | None:
    """Also in such forms as `seg_train` and `train-00001`."""
    words = re.split(r"[\W_]+", name.lower())
    parts = [p for p, form in enumerate(_NAMES) if any(re.fullmatch(form, word) for word in words)]
    return parts[0] if len(parts) == 1 else None


def key_of(name: str) -> int:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "big", signed=True)


def divide(
    given: NDArray[Any], labels: NDArray[Any], keys: NDArray[Any], seed: int
) -> NDArray[Any]:
    """Each example's part. Of each class, a tenth goes to each part that the user has not given."""
    parts, draws = given.copy(), _draws(keys, seed)
    if not (parts == TEST).any():
        parts[parts == VALIDATION] = TEST  # The score to report is that on the user's own.
    order = numpy.argsort(labels, kind="stable")
    classes = numpy.split(order, numpy.flatnonzero(numpy.diff(labels[order])) + 1)
    for part, own in ((TEST, draws), (VALIDATION, 1 - draws)):
        for members in () if (parts == part).any() else classes:
            rows = members[parts[members] == TRAIN]
            ordered = numpy.unique(own[rows])
            if len(ordered) > 1:
                # Whatever its luck, a small class gives one at least, and a fifth at most.
                held = max(min(int((ordered < SHARE).sum()), len(ordered) // 5), 1)
                parts[rows[own[rows] < ordered[held]]] = part
    return parts


def _draws(keys: NDArray[Any], seed: int) -> NDArray[Any]:
    """The keys are hashes already, so an odd factor for each seed orders them anew."""
    factor = numpy.uint64(key_of(str(seed)) % 2**64 | 1)
    draws: NDArray[Any] = keys.astype(numpy.uint64) * factor / 2.0**64
    return draws

"""Identifies examples by 64-bit hashes. Checkpoints store these, so they must never change."""

import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy

from kfp_trainjob.trainer.data.arrays import Array

EMPTY = numpy.zeros(0, "<i8")


def hash_contents(contents: Iterable[bytes]) -> Array:
    return numpy.frombuffer(b"".join(hashlib.sha256(each).digest()[:8] for each in contents), "<i8")


def hash_rows(batch: Array) -> Array:
    """Return a hash of each example, which depends on neither its float type nor its batch."""
    batch = numpy.atleast_1d(batch)
    if batch.dtype.kind not in "fiub":  # Text and objects, whose bytes are padding and addresses.
        return hash_contents(repr(row).encode() for row in batch.tolist())
    rows = numpy.ascontiguousarray(batch, "<f4" if batch.dtype.kind == "f" else "<i8")
    return hash_contents(row.tobytes() for row in rows.reshape(len(rows), -1))


def combine(parts: Sequence[Array]) -> Array:
    """Combine the hashes of each example's parts. A single part keeps its own hashes."""
    return functools.reduce(lambda first, second: first * 1_000_003 + second, parts)

"""Compares a reloaded export with its model, and times both."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy

from kfp_trainjob.contract.errors import Error
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.models.formats import Predict

TRACED_BATCH = 2
CHECKED_BATCHES = (1, 7)  # Neither is the traced size, so a baked-in batch size is detected.
_TIMED_CALLS, _TIMED_SECONDS = 30, 0.5


@dataclass(frozen=True)
class Probes:
    """Random batches, and the model's outputs that an export must reproduce."""

    traced: Array  # The batch that an exporter traces the model with.
    checked: list[Array]
    expected: list[list[Array]]  # All outputs for each checked batch.

    def difference(self, name: str, tolerance: float, actual: list[list[Array]]) -> float:
        """Return the largest difference from the expected outputs, or raise if it is too large."""
        cases = zip(CHECKED_BATCHES, self.expected, actual, strict=True)
        return max(_compare(name, tolerance, *case) for case in cases)


def latency_ms(predict: Predict, example: Array) -> float:
    """Return the median time of one call. The comparison has already warmed the model up."""
    times: list[float] = []
    while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
        began = time.perf_counter()
        predict(example)
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times), 4)


def _compare(
    name: str, tolerance: float, size: int, expected: list[Array], actual: list[Array]
) -> float:
    def mismatch(how: str) -> Error:
        return Error(
            f"The {name} export differs from the model at batch size {size}: {how}. "
            "It was not committed.",
            fix="Look for randomness, or Python state that is not in the state dict.",
        )

    wanted, got = ([list(tensor.shape) for tensor in side] for side in (expected, actual))
    if not wanted or wanted != got:
        raise mismatch(f"its outputs have the shapes {got}, and the model's {wanted}")
    worst = 0.0
    for want, have in zip(expected, actual, strict=True):
        if want.size == 0:
            continue
        if want.dtype.kind != "f":
            gap, allowed = float((want != have).any()), 0.0
        else:
            # Equal infinities are a match, as in a masked logit.
            differs = want != have
            gap = float(abs(want[differs].astype(float) - have[differs]).max(initial=0))
            scale = float(abs(numpy.nan_to_num(want.astype(float), posinf=0, neginf=0)).max())
            allowed = max(tolerance, 4 * float(numpy.finfo(want.dtype).eps)) * scale
        if math.isnan(gap) or gap > allowed:
            raise mismatch(f"by {gap:.3g}, where {allowed:.3g} is allowed")
        worst = max(worst, gap)
    return worst

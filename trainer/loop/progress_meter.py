"""Logs a training's progress."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from kfp_trainjob.contract.events import Progress, report_interval
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader


class ProgressMeter:
    """The loss stays on the device between reports, so steps do not wait for it."""

    def __init__(self, loader: ResumableLoader, mean: Callable[[Tensor], Tensor] | None = None):
        """`mean` averages over the ranks."""
        self._loader, self._mean = loader, mean
        # By steps and not by time, because all ranks must take part in the same reports.
        self._every = report_interval(len(loader))
        self._sum: Tensor | float = 0.0
        self._count, self._left = 0, loader._left
        self._first = self._last = time.monotonic(), self._examples

    def add(self, step: int, loss: Tensor | float) -> float | None:
        """Returns the mean loss whenever it reports."""
        loader = self._loader
        self._sum = self._sum + (loss.detach().float() if isinstance(loss, Tensor) else loss)
        self._count += 1
        batches, self._left = max(self._left - loader._left, 1), loader._left
        if step % self._every and self._left:
            return None
        total = self._mean(self._sum) if self._mean and isinstance(self._sum, Tensor) else self._sum
        mean, self._sum, self._count = float(total) / self._count, 0.0, 0
        if loader._rank == 0:
            now = time.monotonic(), self._examples
            overall, rate = (
                (now[1] - done) / max(now[0] - then, 1e-9)
                for then, done in (self._first, self._last)
            )
            self._last = now
            left = (loader._epochs * loader._size - self._examples) / overall if overall else 0
            steps = step + math.ceil(self._left / batches)
            logger.info(
                str(Progress(loader.epoch + 1, loader._epochs, step, steps, mean, rate, left))
            )
        return mean

    @property
    def _examples(self) -> int:
        return self._loader.epoch * self._loader._size + self._loader._done

"""Writes TensorBoard's event files to the job's folder in the storage."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kfp_trainjob.contract import layout
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.trainer.tracking.base import Point, TrackedRun

_UPLOAD_SECONDS = 30


class TensorBoardTracker:
    def __init__(self, tracked: TrackedRun) -> None:
        from tensorboard import summary

        self._store, self._scratch = open_store(tracked.job), tempfile.TemporaryDirectory()
        self._writer = summary.Writer(self._scratch.name)
        self._uploaded = 0.0

    def send(self, points: Sequence[Point], status: str | None) -> None:
        for name, value, step, moment in points:
            self._writer.add_scalar(name, value, step, wall_time=moment)
        if status is not None or (points and time.time() - self._uploaded > _UPLOAD_SECONDS):
            self._writer.flush()
            self._uploaded = time.time()
            for path in Path(self._scratch.name).iterdir():
                self._store.write(f"{layout.TENSORBOARD}/{path.name}", path.read_bytes())

"""The uploader process: it sends rank 0's metrics as they come, until its standard input ends."""

import json
import math
import select
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kfp_trainjob.contract import events
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.runtime import pip_install
from kfp_trainjob.trainer.tracking.base import EVENTS_FILE, REQUEST_FILE, Point, TrackedRun, Tracker
from kfp_trainjob.trainer.tracking.mlflow import MlflowTracker
from kfp_trainjob.trainer.tracking.tensorboard import TensorBoardTracker

_PAUSE_SECONDS = 2
_MAX_WAITING = 200_000


class _BufferedTracker:
    """Keeps the points that it could not send, until the server is back."""

    def __init__(self, name: str, connect: Callable[[TrackedRun], Tracker], run: TrackedRun):
        self._name, self._connect, self._run = name, connect, run
        self._tracker: Tracker | None = None
        self._waiting: list[Point] = []
        self._has_warned = False
        pip_install.provide([name], [], purpose="Tracking", in_pod=run.in_pod, index=run.pip_index)

    def send(self, points: list[Point], status: str | None) -> None:
        self._waiting = (self._waiting + points)[-_MAX_WAITING:]
        if self._tracker is None and self._run.starts_with_first_metric and not self._waiting:
            return
        try:
            self._tracker = self._tracker or self._connect(self._run)
            self._tracker.send(self._waiting, status)
            self._waiting = []
        except Exception as error:  # Whatever it is, the job must not notice.
            if not self._has_warned or status:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
                logger.warning(
                    f"The metrics do not reach {self._name}, and the job goes on. {cause}"
                )
            self._has_warned = True


def _trackers(run: TrackedRun) -> Iterator[_BufferedTracker]:
    for name, connect in (("tensorboard", TensorBoardTracker), ("mlflow", MlflowTracker)):
        try:
            if getattr(run, name):
                yield _BufferedTracker(name, connect, run)
        except Error as error:
            logger.warning(f"{error.message} {error.fix}")


def _points(line: bytes) -> list[Point]:
    _, event = events.find(line.decode(errors="replace"))
    if not isinstance(event, events.Progress | events.Metrics):
        return []
    return [Point(name, value, event.step, time.time()) for name, value in event.values.items()]


def main(folder: Path) -> None:
    run = TrackedRun(**json.loads((folder / REQUEST_FILE).read_text()))
    trackers, status, rest = list(_trackers(run)), None, b""
    points = [Point(name, value, 0, time.time()) for name, value in run.metrics.items()]
    with (folder / EVENTS_FILE).open("rb") as file:
        while status is None:
            if select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]:
                status = sys.stdin.read()
            *lines, rest = (rest + file.read()).split(b"\n")
            points += [point for line in lines for point in _points(line)]
            for tracker in trackers:
                tracker.send([point for point in points if math.isfinite(point.value)], status)
            points = []


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A job's progress, saves and restarts, read from its log and kept small however long it runs."""

import math
import re
from dataclasses import dataclass

from kfp_trainjob.contract.events import Progress, read_data_summary

_MAX_POINTS, _MAX_MARKS = 600, 100
_MAX_DATA_LINES, _MAX_DATA_CHARS = 100, 2000
_EVENT = re.compile(r"\b(Saved|Resuming from) step (\d{1,15})\b")


@dataclass
class Point:
    """The means of some neighbouring reports."""

    attempt: int
    step: int
    loss: float
    rate: float
    reports: int = 1

    def absorb(self, later: "Point") -> None:
        share = later.reports / (self.reports + later.reports)
        self.loss += (later.loss - self.loss) * share
        self.rate += (later.rate - self.rate) * share
        self.step, self.reports = later.step, self.reports + later.reports


class Marks:
    """Steps at which something happened. Of very many, an evenly spread choice."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.count, self._stride = 0, 1

    def add(self, step: int) -> None:
        if self.count % self._stride == 0:
            self.steps.append(step)
        self.count += 1
        if len(self.steps) > _MAX_MARKS:
            self.steps, self._stride = self.steps[::2], self._stride * 2


class MetricHistory:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self.saves, self.restarts = Marks(), Marks()
        self.last: Progress | None = None
        self.data: list[str] = []  # The summary of the data, which each attempt prints again.
        self._stride, self._is_new_attempt = 1, False

    def restart(self) -> None:
        if self.last and not self._is_new_attempt:
            self.restarts.add(self.last.step)
            self._is_new_attempt = True

    def read(self, line: str, progress: Progress | None) -> None:
        if (summary := read_data_summary(line[:_MAX_DATA_CHARS])) is not None:
            if summary not in self.data and len(self.data) < _MAX_DATA_LINES:
                self.data.append(summary)
        elif progress:
            self._add(progress)
        elif event := _EVENT.search(line):
            if event[1] == "Saved":
                self.saves.add(int(event[2]))
            elif self.last:
                self.restart()
            else:
                self.restarts.add(int(event[2]))

    def _add(self, progress: Progress) -> None:
        if self.last and progress.step < self.last.step:
            self.restart()
        self.last, self._is_new_attempt = progress, False
        if not math.isfinite(progress.loss):
            return
        self._place(Point(self.restarts.count, progress.step, progress.loss, progress.rate))
        while len(self.points) > _MAX_POINTS:
            self._stride *= 2
            earlier, self.points = self.points, []
            for point in earlier:
                self._place(point)

    def _place(self, point: Point) -> None:
        last = self.points[-1] if self.points else None
        # A job that restarts without end must not keep a point for each attempt.
        belongs = last and (last.attempt == point.attempt or point.attempt > _MAX_MARKS)
        if last and belongs and last.reports + point.reports <= self._stride:
            last.absorb(point)
        else:
            self.points.append(point)

"""Puts the nodes' lines in the step's log, holds back floods, and notices signs of progress."""

import collections
import threading
import time
from collections.abc import Callable

from kfp_trainjob.contract.events import DATA_SUMMARY, Progress, read_progress
from kfp_trainjob.contract.failure import FINISHED_MARK
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import write_line
from kfp_trainjob.launcher.metric_history import MetricHistory

# Shared equally between the nodes, so that one cannot silence the others.
_BURST_CHARS = 8 * 2**20
_CHARS_A_SECOND = 64 * 2**10
_LEAST_BURST, _LEAST_RATE = 32 * 2**10, 512
_LINE_OVERHEAD = 10  # Its mark, so that empty lines have a cost too.
_HOLD_SECONDS = 5.0
_TAIL_LINES, _TAIL_CHARS = 20, 500


class _Source:
    def __init__(self, allowance: float, now: float) -> None:
        self.allowance, self.refilled = allowance, now
        self.held = 0
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self.progress = ""


class LogThrottle:
    """`nodes` is None where there is no limit. Lines come from many threads."""

    def __init__(
        self,
        nodes: int | None = None,
        write: Callable[[str], None] = write_line,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._burst = max(_BURST_CHARS / nodes, _LEAST_BURST) if nodes else float("inf")
        self._rate = max(_CHARS_A_SECOND / (nodes or 1), _LEAST_RATE)
        self._write, self._clock = write, clock
        self._sources: dict[str, _Source] = {}
        self._lock = threading.Lock()
        self.history = MetricHistory()
        self.forget()

    def forget(self) -> None:
        """A new attempt counts its steps from the start."""
        self.history.restart()
        self.progress: Progress | None = None
        self.last_line = ""
        self.finished: list[str] = []  # The ranks that have exited with success, in that order.
        self._printed = self._stepped = self._clock()

    @property
    def is_counting_steps(self) -> bool:
        return self.progress is not None and self.progress.step < self.progress.steps

    @property
    def last_sign(self) -> float:
        """When the step last changed. For a job that reports none, any line is a sign."""
        return self._stepped if self.is_counting_steps else self._printed

    def lines(self, name: str, lines: list[str]) -> None:
        if marks := [line for line in lines if line.startswith(FINISHED_MARK)]:
            lines = [line for line in lines if not line.startswith(FINISHED_MARK)]
            place = f" on {name}" if name.startswith("node ") else ""
            self.finished += [f"rank {m.removeprefix(FINISHED_MARK)[:9]}{place}" for m in marks]
        if not lines:
            return
        with self._lock:
            now = self._printed = self._clock()
            self.last_line = f"[{name}] {lines[-1][:_TAIL_CHARS]}"
            source = self._sources.get(name) or _Source(self._burst, now)
            self._sources[name] = source
            shown = self._allowed(source, lines, now)
            if shown:
                self._write("\n".join(f"[{name}] {line}" for line in lines[:shown]))
            source.held += len(lines) - shown
            source.tail.extend(line[:_TAIL_CHARS] for line in lines[shown:][-_TAIL_LINES:])
            for index, line in enumerate(lines):
                if " step " not in line and DATA_SUMMARY not in line:
                    continue
                progress = read_progress(line)
                self.history.read(line, progress)
                if progress:
                    if self.progress is None or progress.step != self.progress.step:
                        self._stepped = now
                    self.progress = progress
                    source.progress = line[:_TAIL_CHARS] if index >= shown else ""

    def flush(self, *, everything: bool = False) -> None:
        """Shows the end of what was held back, since that is where an error would be."""
        with self._lock:
            now = self._clock()
            for name, source in self._sources.items():
                if not source.held or (not everything and now - source.refilled < _HOLD_SECONDS):
                    continue
                shown = list(source.tail)
                if source.progress and source.progress not in shown:
                    shown.insert(0, source.progress)
                if lost := source.held - len(shown):
                    shown.insert(0, f"({count(lost, 'line')} left out: it prints too much.)")
                self._write("\n".join(f"[{name}] {line}" for line in shown))
                source.held, source.progress = 0, ""
                source.tail.clear()

    def _allowed(self, source: _Source, lines: list[str], now: float) -> int:
        if source.held:
            return 0
        earned = (now - source.refilled) * self._rate
        source.allowance, source.refilled = min(source.allowance + earned, self._burst), now
        for index, line in enumerate(lines):
            if len(line) + _LINE_OVERHEAD > source.allowance:
                return index
            source.allowance -= len(line) + _LINE_OVERHEAD
        return len(lines)

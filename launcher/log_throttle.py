"""Writes the nodes' lines to the step's log, and holds back a node that prints too much."""

import collections
from collections.abc import Callable

from kfp_trainjob.contract.util.formatting import count

# These are shared equally between the nodes, so that one node cannot silence the others.
_BURST_CHARS = 8 * 2**20
_CHARS_A_SECOND = 64 * 2**10
_LEAST_BURST, _LEAST_RATE = 32 * 2**10, 512
_LINE_OVERHEAD = 10  # The node's prefix, which gives empty lines a cost too.
_HOLD_SECONDS = 5.0
_TAIL_LINES, TAIL_CHARS = 20, 500


class _Source:
    def __init__(self, allowance: float, now: float) -> None:
        self.allowance, self.refilled = allowance, now
        self.held = 0
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self.progress = ""  # The latest progress line, if it is being held back.


class LogThrottle:
    """A token bucket for each node. With `nodes=None` there is no limit."""

    def __init__(
        self, nodes: int | None, write: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._burst = max(_BURST_CHARS / nodes, _LEAST_BURST) if nodes else float("inf")
        self._rate = max(_CHARS_A_SECOND / (nodes or 1), _LEAST_RATE)
        self._write, self._clock = write, clock
        self._sources: dict[str, _Source] = {}

    def show(self, name: str, lines: list[str], progress_at: int | None = None) -> None:
        """`progress_at` is the index of the latest progress line, which a flood must not hide."""
        now = self._clock()
        source = self._sources[name] = self._sources.get(name) or _Source(self._burst, now)
        if shown := self._allowed(source, lines, now):
            self._write("\n".join(f"[{name}] {line}" for line in lines[:shown]))
        source.held += len(lines) - shown
        source.tail.extend(line[:TAIL_CHARS] for line in lines[shown:][-_TAIL_LINES:])
        if progress_at is not None and progress_at >= shown:
            source.progress = lines[progress_at][:TAIL_CHARS]

    def flush(self, *, everything: bool = False) -> None:
        """Show the end of what was held back, since that is where an error would be."""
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

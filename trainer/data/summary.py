"""Accounts for a data set: what was read, and what was left out and why."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from kfp_trainjob.contract import events
from kfp_trainjob.contract.util.formatting import count

_NAMED = 5


@dataclass
class LeftOut:
    noun: str
    reason: str
    number: int = 0
    first: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        which = f": {first_few(self.first, self.number)}" if self.first else ""
        return f"Left out {count(self.number, self.noun)} ({self.reason}){which}."


class Summary:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.left_out: dict[tuple[str, str], LeftOut] = {}

    def leave_out(self, noun: str, reason: str, name: str = "", number: int = 1) -> None:
        if number:
            entry = self.left_out.setdefault((noun, reason), LeftOut(noun, reason))
            entry.number += number
            if name and len(entry.first) < _NAMED:
                entry.first.append(name)

    def lines(self) -> list[str]:
        return [*self.notes, *map(str, self.left_out.values())]


def first_few(names: Sequence[str], total: int = 0, most: int = _NAMED) -> str:
    """List the first few names. `total` says how many there are, if not all are given."""
    shown = names[:most]
    rest = (total or len(names)) - len(shown)
    return ", ".join(map(printable, shown)) + (f" and {rest:,} more" if rest > 0 else "")


def printable(name: str) -> str:
    """A name may hold line breaks, and bytes that are not text."""
    return (name if name.isprintable() else repr(name)[1:-1])[:200]


def log(lines: Sequence[str]) -> None:
    """Report the summary, for the log and the train step's report."""
    if os.environ.get("RANK", "0") == "0":
        for line in lines:
            events.emit(events.DataSummary(line))

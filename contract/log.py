"""Log lines, and the one line format that carries progress from a job to a terminal."""

import contextlib
import re
import sys
import threading
from dataclasses import dataclass

_LOCK = threading.RLock()
_PROGRESS = re.compile(r"\b(epoch \d+/\d+)  step (\d+)/(\d+)  (loss \S+)  ")


def say(text: str) -> None:
    """Never raises: a terminated step writes to a dead pipe, and still has a job to stop."""
    with _LOCK, contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    epoch: str
    loss: str


def progress_line(
    *, epoch: int, epochs: int, step: int, steps: int, loss: float, rate: float, left: float
) -> str:
    return (
        f"epoch {epoch}/{epochs}  step {step}/{steps}  loss {loss:.4f}  "
        f"{rate:,.0f} examples/s  {left:.0f} s left"
    )


def read_progress(line: str) -> Progress | None:
    match = _PROGRESS.search(line)
    return Progress(int(match[2]), int(match[3]), match[1], match[4]) if match else None

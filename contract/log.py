"""Log lines, and the one line format that carries progress from a job to a terminal."""

import contextlib
import re
import sys
import threading
from dataclasses import dataclass

_LOCK = threading.RLock()
_PROGRESS = re.compile(
    r"\bepoch (\d{1,9})/(\d{1,9})  step (\d{1,15})/(\d{1,15})  loss (-?(?:\d+\.?\d*|nan|inf))  "
    r"(\d[\d,]{0,20}) examples/s  (\d{1,9}) s left"
)
_FIGURES = re.compile(r"(Metrics|Validation) at step (\d{1,15}): (.*)")


def say(text: str) -> None:
    """Never raises: a terminated step writes to a dead pipe, and still has a job to stop."""
    with _LOCK, contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def report_interval(steps: int) -> int:
    """Steps between two progress lines."""
    return max(1, min(steps // 50, 50))


def looks_secret(name: str) -> bool:
    return bool(
        re.search(r"(?i)(^|_)(token|secret|passw(or)?d|(api|access|secret|private)_?key)$", name)
    )


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def duration(seconds: float) -> str:
    """In its two largest units, such as "1 h 30 min"."""
    parts: list[str] = []
    rest = round(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(filter(None, parts[:2])) or "0 s"


@dataclass(frozen=True)
class Progress:
    epoch: int
    epochs: int
    step: int
    steps: int
    loss: float
    rate: float  # Examples a second.
    left: float  # Seconds.

    def __str__(self) -> str:
        return (
            f"epoch {self.epoch}/{self.epochs}  step {self.step}/{self.steps}  "
            f"loss {self.loss:.4f}  {self.rate:,.0f} examples/s  {self.left:.0f} s left"
        )


def read_progress(line: str) -> Progress | None:
    match = _PROGRESS.search(line)
    if not match:
        return None
    epoch, epochs, step, steps = map(int, match.groups()[:4])
    loss, rate, left = (float(text.replace(",", "")) for text in match.groups()[4:])
    return Progress(epoch, epochs, step, steps, loss, rate, left)


def read_figures(line: str) -> tuple[int, dict[str, float]] | None:
    """Of a progress line, or of one such as `Metrics at step 5: gap 0.1, rate 2e-4`."""
    if progress := read_progress(line):
        return progress.step, {"loss": progress.loss, "examples_per_second": progress.rate}
    if not (match := _FIGURES.match(line)):
        return None
    prefix, figures = "validation/" * (match[1] == "Validation"), {}
    for pair in match[3].removesuffix(" (best)").split(","):
        with contextlib.suppress(ValueError):
            name, value = pair.strip().rsplit(None, 1)
            figures[prefix + name] = float(value)
    return int(match[2]), figures

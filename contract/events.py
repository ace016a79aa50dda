"""The lines that carry a job's progress and figures to a terminal, a report and the trackers."""

import contextlib
import re
from dataclasses import dataclass

_PROGRESS = re.compile(
    r"\bepoch (\d{1,9})/(\d{1,9})  step (\d{1,15})/(\d{1,15})  loss (-?(?:\d+(?:\.\d*)?|nan|inf))  "
    r"(\d[\d,]{0,20}) examples/s  (\d{1,9}) s left"
)
_FIGURES = re.compile(r"(Metrics|Validation) at step (\d{1,15}): (.*)")
# Begins each line of what a built-in recipe says about its data.
DATA_SUMMARY = "Data summary: "
_SUMMARY = re.compile(rf"(?:\[rank \d+\] )?{DATA_SUMMARY}(.*)")


def read_data_summary(line: str) -> str | None:
    match = _SUMMARY.match(line)
    return match[1] if match else None


def report_interval(steps: int) -> int:
    """Steps between two progress lines."""
    return max(1, min(steps // 50, 50))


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

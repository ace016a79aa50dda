"""Takes turns between the sides of a comparison, and reports medians, spread and their ratio."""

import math
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

BASELINES = Path(__file__).with_name("baselines")
COMMAND = [sys.executable, "-m", "kfp_trainjob.client.cli"]


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def in_turns(
    sides: Mapping[str, Callable[[], object]], turns: int, *, deadline: float = math.inf
) -> dict[str, list]:
    """Run each side once in each turn. $TURNS overrides the number of turns.

    A further turn is left out if, taking as long as the last, it would end after `deadline`,
    which is a reading of `time.monotonic`.
    """
    results: dict[str, list] = {name: [] for name in sides}
    for _ in range(int(os.environ.get("TURNS", turns))):
        began = time.monotonic()
        for name, side in sides.items():
            results[name].append(side())
        if time.monotonic() + (time.monotonic() - began) > deadline:
            break
    return results


def spread(values: Sequence[float]) -> str:
    low, middle, high = (pick(values) for pick in (min, statistics.median, max))
    if len(values) == 1:
        return _figure(middle)
    return f"{_figure(middle)} ({_figure(low)} to {_figure(high)})"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def report(
    what: str,
    ours: Sequence[float],
    baseline: Sequence[float],
    *,
    at_most: float | None = None,
    at_least: float | None = None,
    of: str = "ratio",
) -> None:
    """`of` is what the target is for: the ratio, the difference, or ours."""
    own, other = statistics.median(ours), statistics.median(baseline)
    figure = {"ratio": own / other, "difference": own - other, "ours": own}[of]
    line = f"{what}: {spread(ours)}, baseline {spread(baseline)}, ratio {own / other:.2f}"
    line += f", difference {figure:.2f}" * (of == "difference")
    if at_most is not None or at_least is not None:
        is_met = figure <= at_most if at_least is None else figure >= at_least
        line += f"; target {at_most or at_least:g} {'met' if is_met else 'MISSED'}"
    print(line, flush=True)


class Log:
    """Runs a command to its end, and notes when each of its lines came."""

    def __init__(
        self, *command: object, cwd: Path, echo: bool = False, **variables: object
    ) -> None:
        """`echo` prints the lines as they come, so that a command that hangs shows where."""
        words = list(map(str, command))
        own = {**os.environ, "PYTHONUNBUFFERED": "1", **{k: str(v) for k, v in variables.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.lines: list[tuple[float, str]] = []
        if echo:
            print(f"$ {shlex.join(words)}", flush=True)
        began = time.perf_counter()
        with subprocess.Popen(words, cwd=cwd, env=own, text=True, **pipes) as process:
            for line in process.stdout:
                self.lines.append((time.perf_counter() - began, line))
                if echo:
                    print(line, end="", flush=True)
        self.seconds = time.perf_counter() - began
        if process.returncode:
            tail = "".join(line for _, line in self.lines[-1 if echo else -40 :]).rstrip()
            sys.exit(f"{tail} (exit status {process.returncode})")

    def at(self, text: str) -> float:
        for moment, line in self.lines:
            if text in line:
                return moment
        raise LookupError(f"The command printed no line with {text!r}.")

    def between(self, first: str, last: str) -> float:
        return self.at(last) - self.at(first)

    def number_after(self, text: str) -> float:
        line = next(line for _, line in reversed(self.lines) if text in line)
        return float(line.partition(text)[2].split()[0].strip(","))


def torchrun(processes: int, script: Path, *arguments: object) -> list[object]:
    wiring = ["--nproc-per-node", processes, "--rdzv-backend", "c10d"]
    wiring += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *wiring, script, *arguments]


def main(*parts: Callable, **shared: object) -> None:
    """Runs the parts that the command line names, or all."""
    known = {part.__name__: part for part in parts}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name in sys.argv[1:] or known:
        known[name](**shared)

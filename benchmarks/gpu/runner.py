"""Runs each row as a process of its own within a time limit, and keeps the table up to date."""

import collections
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from gpu import results
from gpu.results import Findings, Outcome
from kfp_trainjob.launcher.local.process_guard import GuardedProcess

LIMIT_SECONDS = 8 * 60
FINDINGS = "findings.json"
_TAIL_LINES = 40


def run(
    commands: Mapping[str, Sequence[str]],
    *,
    scratch: Path,
    table: Path,
    heading: str,
    at_once: int = 1,
) -> bool:
    """Run every row, and return whether all of them passed.

    A row's command gets an empty folder as its last argument, and leaves its findings there.
    All that the rows print goes to a log beside the table.
    """
    outcomes: dict[str, Outcome | None] = dict.fromkeys(commands)
    waiting, running = collections.deque(commands), list[_Row]()
    table.parent.mkdir(parents=True, exist_ok=True)
    table.write_text(results.table(heading, outcomes))
    with table.with_name(f"{table.name}.log").open("w", buffering=1) as log:
        try:
            while waiting or running:
                if waiting and len(running) < at_once:
                    name = waiting.popleft()
                    running.append(_Row(name, commands[name], scratch / name, log))
                time.sleep(0.05)
                for row in [r for r in running if r.has_ended or r.seconds > LIMIT_SECONDS]:
                    outcomes[row.name] = row.finish()
                    running.remove(row)
                    table.write_text(results.table(heading, outcomes))
        finally:
            for row in running:
                row.stop()
    return all(outcome and not outcome.failure for outcome in outcomes.values())


class _Row:
    def __init__(self, name: str, command: Sequence[str], folder: Path, log: TextIO) -> None:
        self.name, self._folder, self._log = name, folder, log
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._began = time.monotonic()
        # Removing the folder then frees the disk, even after a row that was killed.
        (folder / "tmp").mkdir(parents=True)
        own = {"TMPDIR": str(folder / "tmp"), "KFP_TRAINJOB_CACHE": str(folder / "cache")}
        print(f"{name}: started", file=sys.stderr)
        # Killing a process group would miss torchrun's ranks, which start sessions of their own.
        self._process = GuardedProcess(
            [*command, str(folder)], env=os.environ | own, grace=0, on_line=self._record
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> int:
        """End the row and every process that it started, and return its exit status."""
        self._process.terminate()
        return self._process.wait()

    def finish(self) -> Outcome:
        is_late, seconds = not self.has_ended, self.seconds
        status, findings = self.stop(), self._folder / FINDINGS
        if is_late:
            outcome = Outcome(seconds, f"It was stopped at the limit of {LIMIT_SECONDS} s.")
        elif status:
            last_line = self._tail[-1][:200] if self._tail else "It printed nothing."
            outcome = Outcome(seconds, f"Status {status}: {last_line}")
        elif not findings.exists():
            outcome = Outcome(seconds, f"It left no {FINDINGS}.")
        else:
            outcome = Outcome(seconds, findings=Findings.load(findings))
        shutil.rmtree(self._folder)
        if outcome.failure:
            print(*self._tail, f"{self.name}: failed. {outcome.failure}", sep="\n", file=sys.stderr)
        else:
            print(f"{self.name}: passed in {seconds:.0f} s", file=sys.stderr)
        return outcome

    def _record(self, line: str) -> None:
        self._log.write(f"[{self.name} {self.seconds:5.1f}] {line}\n")
        if line.strip():
            self._tail.append(line)

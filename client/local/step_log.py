"""Shows a step's log, with its progress lines as one bar when that is a terminal."""

import contextlib
import importlib.util
import logging
import sys
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import events
from kfp_trainjob.contract.events import Progress, text_events
from kfp_trainjob.contract.util import formatting
from kfp_trainjob.contract.util.log import logger, write_line


class StepLog:
    def __init__(self, step: str, log: Path, *, prefixed: bool) -> None:
        self._prefix = f"[{step}] " if prefixed else ""
        self._log = log.open("a", encoding="utf-8", buffering=1)
        self._bar: Any = None
        has_tqdm = importlib.util.find_spec("tqdm") is not None
        self._wants_bar = sys.stderr.isatty() and has_tqdm and not prefixed

    def show(self, line: str) -> None:
        text, event = events.find(line)
        if event:
            line = f"{text}{event}"
        if not self._log.closed:
            with contextlib.suppress(OSError):  # On a full disk, the line is still to be shown.
                self._log.write(line + "\n")
        if event and not logger.isEnabledFor(logging.INFO):
            return
        if self._wants_bar and isinstance(progress := event or text_events.parse(line), Progress):
            self._advance(progress)
        elif self._bar is not None:
            self._bar.write(line, file=sys.stderr)
        else:
            write_line(self._prefix + line)

    def close(self) -> None:
        self._end_bar()
        with contextlib.suppress(OSError):
            self._log.close()

    def _advance(self, progress: Progress) -> None:
        from tqdm import tqdm

        epoch = f"epoch {progress.epoch}/{progress.epochs}"
        if self._bar is None:
            total, done = progress.steps, progress.step
            self._bar = tqdm(desc=epoch, total=total, initial=done, unit="step", dynamic_ncols=True)
        self._bar.set_description(epoch, refresh=False)
        self._bar.set_postfix_str(f"loss {formatting.metric(progress.loss)}", refresh=False)
        self._bar.update(progress.step - self._bar.n)
        if progress.step == progress.steps:
            self._end_bar()

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

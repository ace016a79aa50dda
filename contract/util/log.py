"""The `kfp_trainjob` logger, which writes to standard error without any configuration.

A level applies in the process where a message arises. A line that comes from another process is
therefore passed on with `write_line`, at any level.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from kfp_trainjob.contract import env

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which Jupyter and pytest replace.

    `StreamHandler` would swallow the exception with which a signal handler stops the process.
    """

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno != logging.INFO:
            text = f"{record.levelname.lower()}: {text}"
        evidence = getattr(record, "evidence", "").rstrip()
        return f"{evidence}\n{text}" if evidence else text

    def handle(self, record: logging.LogRecord) -> bool:
        # Unlike the base class, this cannot be interrupted between taking a lock and guarding it.
        if is_shown := bool(self.filter(record)):
            write_line(self.format(record))
        return is_shown


class _Logger(logging.Logger):
    """An unregistered child of the public logger, which a script's `dictConfig` cannot disable."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.getEffectiveLevel()


_handler = _StderrHandler()
_public = logging.getLogger("kfp_trainjob")
_public.addHandler(_handler)
_public.propagate = False  # A script that configures the root logger would get each line twice.
logger = _Logger(_public.name)
logger.parent = _public


def write_line(text: str) -> None:
    """Write to standard error at any level. A closed pipe is ignored, so that cleanup goes on."""
    assert _handler.lock is not None  # It is reentrant, and `logging` renews it after a fork.
    with _handler.lock, contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def set_level(name: str) -> None:
    """Set the level to `debug`, `info` or `warning`. An unknown name means `info`."""
    _public.setLevel(_LEVELS.get(name.lower(), logging.INFO))


def level_name() -> str:
    """Return the level that child processes and jobs get. It never hides their warnings."""
    return next((name for name, level in _LEVELS.items() if logger.isEnabledFor(level)), "warning")


@contextlib.contextmanager
def at_level(name: str | None) -> Iterator[None]:
    """Change the level for the duration of a block. None leaves it as it is."""
    previous = _public.level
    if name:
        set_level(name)
    try:
        yield
    finally:
        _public.setLevel(previous)


if _public.level == logging.NOTSET:
    set_level(os.environ.get(env.LOG_LEVEL, ""))

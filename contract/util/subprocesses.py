"""Starts our own modules in new processes."""

import contextlib
import gc
import sys
from collections.abc import Iterator

# `python -m` puts the working folder first on the path, where a user's `signal.py` would win.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _RUN, module, *arguments]


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would otherwise take a quarter of an import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

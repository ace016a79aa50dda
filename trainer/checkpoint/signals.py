"""Holds SIGTERM and Ctrl-C back until the training has been saved."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env

_LOADER = "torch.utils.data.dataloader"

_previous: dict[int, Any] = {}
_received: list[int] = []
_listeners: set[int] = set()


def listen(listener: object, *, to_ctrl_c: bool) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for number in [signal.SIGTERM, *([signal.SIGINT, signal.SIGHUP] if to_ctrl_c else [])]:
        if number not in _previous and signal.getsignal(number) != signal.SIG_IGN:
            _previous[number] = signal.signal(number, _note)
    if not _listeners and (mark := _mark()):
        mark.touch()
    _listeners.add(id(listener))


def received() -> int:
    return _received[0] if _received else 0


def release(listener: object) -> None:
    if id(listener) in _listeners:
        _listeners.remove(id(listener))
        if not _listeners:
            if mark := _mark():
                mark.unlink(missing_ok=True)
            _forget()


def _note(number: int, _frame: object) -> None:
    if number == signal.SIGINT and _received and "TORCHELASTIC_RUN_ID" not in os.environ:
        raise KeyboardInterrupt  # The second time. torchrun may pass one on twice.
    if not _received:
        # Not `print`, which the signal may have interrupted.
        with contextlib.suppress(OSError):
            os.write(2, f"{signal.Signals(number).name}: stopping after the next save.\n".encode())
    _received.append(number)


def _mark() -> Path | None:
    folder = os.environ.get(env.FAILURES_DIR)
    return Path(folder, f"{os.getpid()}.listening") if folder else None


def _forget() -> None:
    with contextlib.suppress(ValueError):
        while _previous:
            number, handler = _previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _received.clear()
    _listeners.clear()


def fork_by_default() -> None:
    """As before Python 3.14, since only a forked worker can be kept from the group's signal.

    Not `set_start_method`, after which the user could no longer call it.
    """
    if sys.platform == "linux":
        default = multiprocessing.context._default_context
        vars(default)["_default_context"] = multiprocessing.get_context("fork")


def _after_fork() -> None:
    _forget()  # A worker must still end when it is told to.
    # A signal to the process group would kill a data loader's, and that raises before the save.
    if any(frame.f_globals.get("__name__") == _LOADER for frame, _ in traceback.walk_stack(None)):
        os.setpgid(0, 0)


os.register_at_fork(after_in_child=_after_fork)

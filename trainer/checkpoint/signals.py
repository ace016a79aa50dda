"""Holds SIGTERM and Ctrl-C back until the training has been saved."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from kfp_trainjob.trainer.runtime.rank_notes import RankNotes

_LOADER = "torch.utils.data.dataloader"

_previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
_received: list[int] = []
_listeners: set[int] = set()


def listen(listener: object, *, with_interrupts: bool) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for number in [signal.SIGTERM, *([signal.SIGINT, signal.SIGHUP] if with_interrupts else [])]:
        if number not in _previous and signal.getsignal(number) != signal.SIG_IGN:
            _previous[number] = signal.signal(number, _handle)
    if not _listeners and (notes := RankNotes.of_this_process()):
        notes.set_listening(True)
    _listeners.add(id(listener))


def received() -> int:
    return _received[0] if _received else 0


def release(listener: object) -> None:
    if id(listener) in _listeners:
        _listeners.remove(id(listener))
        if not _listeners:
            if notes := RankNotes.of_this_process():
                notes.set_listening(False)
            _restore_handlers()


def _handle(number: int, _frame: object) -> None:
    if number == signal.SIGINT and _received and "TORCHELASTIC_RUN_ID" not in os.environ:
        # A second Ctrl-C aborts, except under torchrun, which may pass one on twice.
        raise KeyboardInterrupt
    if not _received:
        # The signal may have interrupted `print`, which is not reentrant.
        with contextlib.suppress(OSError):
            os.write(2, f"{signal.Signals(number).name}: stopping after the next save.\n".encode())
    _received.append(number)


def _restore_handlers() -> None:
    with contextlib.suppress(ValueError):
        while _previous:
            number, handler = _previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _received.clear()
    _listeners.clear()


def _after_fork() -> None:
    _restore_handlers()  # A worker must still end when it is told to.
    # A signal to the group would kill a data loader's worker, which raises before the save.
    if any(frame.f_globals.get("__name__") == _LOADER for frame, _ in traceback.walk_stack(None)):
        os.setpgid(0, 0)


os.register_at_fork(after_in_child=_after_fork)

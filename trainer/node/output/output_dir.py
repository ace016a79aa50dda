"""A node's output folder, and how one attempt hands it to the next."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kfp_trainjob.contract import layout
from kfp_trainjob.contract.errors import Error, Superseded
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import Store
from kfp_trainjob.storage.checkpoints.fence import Fence
from kfp_trainjob.storage.checkpoints.mirror import Mirror

_SYNC_SECONDS = float(os.environ.get("KFP_TRAINJOB_SYNC_SECONDS") or 60)
_SETTLE_SECONDS = 0.2
_CHECK_SECONDS = 15.0
_BEAT_SECONDS, _SILENCE_SECONDS = 1.0, 5.0
_STOPPING = "stopping"
# Its time tells a pruner that the job runs, even if its program writes nothing.
_ALIVE, _ALIVE_SECONDS = "alive", 180.0


class OutputFolder:
    """On a claim or in a folder it is in the storage. On S3 it is local, and has a copy there."""

    def __init__(self, job: Store, node: int, scratch: Path, is_done: Callable[[], bool]) -> None:
        self._own, self._is_done = job.under(layout.node_own(node)), is_done
        self._wait_for_the_last_attempt()
        self._fence = Fence(self._own.under(layout.CLAIMS))
        self._fence.claim()
        stored = job.local_folder(layout.node_output(node))
        self.path, self._mirror = stored or scratch / "output", None
        if stored is None:
            self.path.mkdir()
            self._mirror = Mirror(self.path, self._own.under("copy", self.check))
            if files := self._mirror.restore():
                logger.info(
                    f"The output folder has {count(files, 'file')} from an earlier attempt."
                )
        # An earlier attempt that is cut off from the others may still have these open.
        self._inherited = set(_inodes(stored)) if stored else set()
        self.superseded: Superseded | None = None
        self._closed, self._handed_over = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._beat = threading.Thread(target=self._keep_beating, daemon=True)
        self._keeper.start()

    @property
    def is_copied(self) -> bool:
        return self._mirror is not None

    def is_own(self, inode: int) -> bool:
        """Return whether this attempt has made the file."""
        return inode not in self._inherited

    def check(self) -> None:
        """Raises if the job's files are no longer this attempt's to change."""
        self._fence.check()
        if self._is_done():
            raise Superseded("Another attempt has finished this job, so this one stores nothing.")

    def announce_stop(self) -> None:
        """Kubernetes may start the next pod while this one is still saving."""
        if self._beat.ident is None:
            self._beat.start()

    def close(self, *, finished: bool) -> None:
        self._closed.set()
        self._keeper.join()
        if self._mirror and not finished and not self.superseded:
            self.announce_stop()
            self._attempt(functools.partial(self._mirror.sync, settle=0))
        self._handed_over.set()
        if self._beat.ident is not None:
            self._beat.join()

    def _keep(self) -> None:
        alive_at = time.monotonic()
        while not self.superseded and not self._closed.wait(min(_CHECK_SECONDS, _SYNC_SECONDS)):
            self._attempt(self.check)
            if time.monotonic() - alive_at >= _ALIVE_SECONDS and not self.superseded:
                alive_at = time.monotonic()
                self._attempt(lambda: self._own.write(_ALIVE, b""))
            if self._mirror and time.monotonic() - self._mirror.synced_at >= _SYNC_SECONDS:
                self._attempt(functools.partial(self._mirror.sync, _SETTLE_SECONDS))

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Superseded as error:
            self.superseded = error
        except (Error, OSError) as error:
            logger.warning(f"The output folder may not survive a restart. {error}")

    def _keep_beating(self) -> None:
        with contextlib.suppress(Error):
            while not self._handed_over.is_set():
                self._own.write(_STOPPING, repr(time.time()).encode())
                self._handed_over.wait(_BEAT_SECONDS)
            self._own.delete(_STOPPING)

    def _wait_for_the_last_attempt(self) -> None:
        """By whether its mark still changes, so that no two clocks are compared."""
        last, changed_at = None, 0.0
        while (beat := self._own.read(_STOPPING, 100)) is not None:
            if last is None:
                logger.info("Waiting: an earlier attempt of this node is still saving.")
            if beat != last:
                last, changed_at = beat, time.monotonic()
            elif time.monotonic() - changed_at > _SILENCE_SECONDS:
                self._own.delete(_STOPPING)
            time.sleep(0.2)


def _inodes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.lstat(os.path.join(parent, name)).st_ino

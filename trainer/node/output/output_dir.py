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
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 1.0, 5.0
_STOPPING = "stopping"
# This file's modification time tells a pruner that the job runs, even if it writes nothing.
_ALIVE, _ALIVE_SECONDS = "alive", 180.0


class OutputFolder:
    """On a PVC or in a folder, it lies in the storage. With S3, it is local and is mirrored."""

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
            if restored := self._mirror.restore():
                files = count(restored, "file")
                logger.info(f"The output folder has {files} from an earlier attempt.")
        # An earlier attempt that is cut off from the others may still have these open.
        self._inherited = set(_inodes(stored)) if stored else set()
        self.superseded: Superseded | None = None
        self._closed, self._handed_over = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._watcher.start()

    @property
    def is_mirrored(self) -> bool:
        return self._mirror is not None

    def is_own(self, inode: int) -> bool:
        """Return whether this attempt has made the file."""
        return inode not in self._inherited

    def check(self) -> None:
        """Raise Superseded if this attempt may no longer change the job's files."""
        self._fence.check()
        if self._is_done():
            raise Superseded("Another attempt has finished this job, so this one stores nothing.")

    def announce_stop(self) -> None:
        """Make the next attempt wait, since Kubernetes may start it while this one is saving."""
        if self._heartbeat.ident is None:
            self._heartbeat.start()

    def close(self, *, finished: bool) -> None:
        self._closed.set()
        self._watcher.join()
        if self._mirror and not finished and not self.superseded:
            self.announce_stop()
            self._try(functools.partial(self._mirror.sync, settle=0))
        self._handed_over.set()
        if self._heartbeat.ident is not None:
            self._heartbeat.join()

    def _watch(self) -> None:
        alive_at = time.monotonic()
        while not self.superseded and not self._closed.wait(min(_CHECK_SECONDS, _SYNC_SECONDS)):
            self._try(self.check)
            if time.monotonic() - alive_at >= _ALIVE_SECONDS and not self.superseded:
                alive_at = time.monotonic()
                self._try(lambda: self._own.write(_ALIVE, b""))
            if self._mirror and time.monotonic() - self._mirror.synced_at >= _SYNC_SECONDS:
                self._try(functools.partial(self._mirror.sync, _SETTLE_SECONDS))

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Superseded as error:
            self.superseded = error
        except (Error, OSError) as error:
            logger.warning(f"The output folder may not survive a restart. {error}")

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(Error):
            while not self._handed_over.is_set():
                self._own.write(_STOPPING, repr(time.time()).encode())
                self._handed_over.wait(_HEARTBEAT_SECONDS)
            self._own.delete(_STOPPING)

    def _wait_for_the_last_attempt(self) -> None:
        """Wait for as long as its heartbeat changes, which needs no comparison of two clocks."""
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

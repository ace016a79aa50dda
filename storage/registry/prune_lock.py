"""Keeps a pruner from deleting what a step is using.

Each side writes a lock file and then looks for the other's, so at least one of them gives way.
A lock file lists paths in the storage, and a folder's path covers everything in it.
"""

import contextlib
import json
import re
import threading
import time
import uuid
from collections.abc import Collection, Iterator

from kfp_trainjob.contract import layout
from kfp_trainjob.contract.checkpoint_manifest import MAX_MANIFEST_BYTES
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.storage.backends.base import Store

HELD, DOOMED = "held", "doomed"
# The lock file of a killed process expires after this long.
LIFE_SECONDS = 900.0
_RENEW_SECONDS = 60.0
_NAME = re.compile(rf"({HELD}|{DOOMED})-(\d+)-[0-9a-f]+")


class PruneLock:
    def __init__(self, storage: Store, kind: str, paths: Collection[str]) -> None:
        self._folder, self._kind = storage.under(layout.MARKS), kind
        self._content, self._names = json.dumps(sorted(paths)).encode(), list[str]()
        self._ended, self._has_lapsed, self._renewed_at = threading.Event(), False, time.time()

    def __enter__(self) -> "PruneLock":
        self._renew()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        with contextlib.suppress(RuntimeError):  # Python may start no thread while it exits.
            self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._renewer.ident is not None:
            self._renewer.join()
        with contextlib.suppress(StorageError):  # It expires by itself.
            for name in self._names:
                self._folder.delete(name)

    @property
    def has_lapsed(self) -> bool:
        """Whether others may have taken it for expired, as after this process was frozen."""
        return self._has_lapsed or time.time() - self._renewed_at > LIFE_SECONDS / 2

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError):
                self._renew()

    def _renew(self) -> None:
        now = time.time()
        self._folder.write(name := f"{self._kind}-{now:.0f}-{uuid.uuid4().hex}", self._content)
        self._has_lapsed, self._renewed_at = self.has_lapsed, now
        self._names.append(name)
        # The previous file stays too, so that a reader always finds one.
        while len(self._names) > 2:
            self._folder.delete(self._names.pop(0))


def paths(storage: Store, kind: str) -> set[str]:
    """Return the paths in the unexpired lock files of one kind."""
    folder, found = storage.under(layout.MARKS), set()
    for name in _names(folder, alive=True):
        if name.startswith(kind):
            found.update(json.loads(folder.read(name, MAX_MANIFEST_BYTES) or "[]"))
    return found


def remove_expired(storage: Store) -> None:
    folder = storage.under(layout.MARKS)
    for name in _names(folder, alive=False):
        folder.delete(name)


def _names(folder: Store, *, alive: bool) -> Iterator[str]:
    for match in filter(None, map(_NAME.fullmatch, folder.children())):
        if (time.time() - int(match[2]) < LIFE_SECONDS) == alive:
            yield match[0]

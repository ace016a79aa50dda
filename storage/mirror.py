"""Keeps a copy of a folder that a running script writes to, for the attempt that follows.

Each version of a file is an object of its own, and an index that is written last names them. So a
kill at any moment leaves the previous copy whole.
"""

import contextlib
import glob
import os
import shutil
import stat
import time
import uuid
from pathlib import Path

from kfp_trainjob.contract.details import Details
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.contract.records import File, Manifest
from kfp_trainjob.storage import checkpoints, parallel
from kfp_trainjob.storage.store import Store

Stamp = tuple[int, int]  # Size, and modification time in nanoseconds.
_SMALL_BYTES = 16 * 2**20


class Mirror:
    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store = folder, store
        # By the name in the folder: the object, its digest, and the stamp of what was copied.
        self._copies: dict[str, tuple[str, File, Stamp]] = {}
        self._restless: set[str] = set()
        self.synced_at = time.monotonic()

    def restore(self) -> int:
        """Returns the number of files."""
        if (manifest := checkpoints.read_manifest(self._store)) is None:
            return 0
        scratch = self._folder.with_name(f"{self._folder.name}.incoming")
        paths = checkpoints.fetch_verified(self._store, manifest.files, scratch)
        for stored, entry in manifest.files.items():
            # Its name there is "VERSION/NAME", which the manifest's own check keeps inside.
            name, changed = stored.partition("/")[2], manifest.details.modified[stored]
            path = self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            (shutil.move if paths[stored].is_relative_to(scratch) else shutil.copy)(
                paths[stored], path
            )
            os.utime(path, ns=(changed, changed))  # Scripts find their newest file by this.
            self._copies[name] = (stored, entry, (entry.size, path.stat().st_mtime_ns))
        return len(paths)

    def sync(self, settle: float) -> None:
        """A file that is open, or changes within `settle` seconds, waits for the next call."""
        stamps, self.synced_at = self._stamps(), time.monotonic()
        changed = [n for n in stamps if n not in self._copies or self._copies[n][2] != stamps[n]]
        if not changed and stamps.keys() == self._copies.keys():
            return
        time.sleep(settle)
        version, in_use = uuid.uuid4().hex[:12], _open_for_writing() if settle else set()

        def copy(name: str) -> tuple[str, File, Stamp] | None:
            stored, path = f"{version}/{name}", self._folder / name
            if _stamp(path) != stamps[name] or os.path.realpath(path) in in_use:
                return None
            try:
                # A small file may change faster than it can be sent.
                held = memoryview(path.read_bytes()) if stamps[name][0] < _SMALL_BYTES else None
                is_whole = held is not None and _stamp(path) == stamps[name]
                source = path if held is None else held
                entry = checkpoints.publish(self._store, {stored: source})[stored]
                if is_whole or _stamp(path) == stamps[name]:
                    return stored, entry, stamps[name]
            except (StorageError, OSError):
                if _stamp(path) == stamps[name]:
                    raise
            return None

        made = dict(zip(changed, parallel.each(copy, changed, threads=4), strict=True))
        restless = {name for name, result in made.items() if result is None}
        # A new file may be replacing a deleted one. A log, which never rests, is not.
        keeps_deleted = bool(restless - self._restless)
        copies = {n: each for n, each in self._copies.items() if n in stamps or keeps_deleted}
        copies |= {name: result for name, result in made.items() if result}
        files = {stored: entry for stored, entry, _ in copies.values()}
        modified = {stored: stamp[1] for stored, _, stamp in copies.values()}
        checkpoints.commit(self._store, Manifest("mirror", files, Details(modified=modified)))
        self._copies, self._restless = copies, restless
        checkpoints.remove_strays(self._store, files)

    def _stamps(self) -> dict[str, Stamp]:
        paths = (Path(top, name) for top, _, names in os.walk(self._folder) for name in names)
        found = {path.relative_to(self._folder).as_posix(): _stamp(path) for path in paths}
        return {name: stamp for name, stamp in found.items() if stamp}


def _stamp(path: Path) -> Stamp | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_size, status.st_mtime_ns
    return None


def _open_for_writing() -> set[str]:
    """Empty where there is no /proc."""
    paths = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                paths.add(os.readlink(link))
    return paths

"""A store in a folder, which may be a mounted PVC. It uses no lock, so it works on NFS too."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kfp_trainjob.contract.checkpoint_manifest import PARTIAL
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.storage.backends import election

PAGE_BYTES = 4096
_DIRECT_FROM_BYTES, _BLOCK_BYTES = 2**20, 64 * 2**20
_STALE_TRIES = 5
_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

Result = TypeVar("Result")
Gate = Callable[[], None]  # A store calls it before each change, and it may raise.


@dataclass(frozen=True)
class Stat:
    size: int
    modified: float


class FolderStore:
    def __init__(self, root: Path, uri: str, *, on_pvc: bool, gate: Gate = lambda: None) -> None:
        self._root, self.uri, self._on_pvc, self._gate = root, uri, on_pvc, gate

    def under(self, folder: str, gate: Gate | None = None) -> "FolderStore":
        uri = f"{self.uri.rstrip('/')}/{folder}".rstrip("/")
        return FolderStore(self._root / folder, uri, on_pvc=self._on_pvc, gate=gate or self._gate)

    def read(self, name: str, limit: int) -> bytes | None:
        def read(path: Path) -> bytes:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size > limit:
                    raise OSError(errno.EFBIG, f"It is over the limit of {limit:,} bytes")
                return file.read()

        return self._unless_missing("read", name, read)

    def read_into(self, name: str, buffer: memoryview) -> int | None:
        def read(path: Path) -> int:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                return file.readinto(buffer) if size == len(buffer) else size

        return self._unless_missing("read", name, read)

    def fetch(self, name: str, scratch: Path) -> Path | None:
        status = self._unless_missing("read", name, Path.stat)
        return self._root / name if status and stat.S_ISREG(status.st_mode) else None

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self._replacing(name) as partial, partial.open("wb") as file:
            written = _write_direct(file.fileno(), memoryview(content))
            file.write(content[written:])

    def create(self, name: str, content: bytes) -> bool:
        def put(check_turn: Callable[[], None]) -> None:
            def gate() -> None:
                self._gate()
                check_turn()

            self.under("", gate).write(name, content)

        def place(partial: Path, target: Path) -> None:
            try:
                os.link(partial, target)
            except FileExistsError:
                pass
            except OSError:  # SMB and object stores have no links.
                election.create(self, name, put)

        with self._replacing(name, place) as partial:
            partial.write_bytes(content)
        # NFS can report a link that it has made as failed.
        return self.read(name, election.MAX_BYTES) == content

    def upload(self, name: str, source: Path, *, may_link: bool = False) -> None:
        with self._replacing(name) as partial:
            if not (may_link and _link(source, partial)):
                _copy(source, partial)

    def children(self, folder: str = "") -> list[str]:
        def names(path: Path) -> list[str]:
            with os.scandir(path) as entries:
                return sorted(
                    f"{e.name}/" if e.is_dir(follow_symlinks=False) else e.name for e in entries
                )

        return self._unless_missing("list", folder, names) or []

    def walk(self) -> list[str]:
        found = []
        for name in self.children():
            is_folder = name.endswith("/")
            found += [name + deep for deep in self.under(name[:-1]).walk()] if is_folder else [name]
        return found

    def stat_all(self) -> dict[str, Stat]:
        found = {}
        for name in self.walk():
            if status := self._unless_missing("read", name, Path.lstat):
                found[name] = Stat(status.st_size, status.st_mtime)
        return found

    def delete(self, name: str) -> None:
        self._gate()
        self._unless_missing("delete", name, Path.unlink)

    def clear(self, folder: str) -> None:
        self._gate()
        self._unless_missing("delete", folder, shutil.rmtree)

    def remove_empty_folders(self) -> None:
        for folder, _, _ in os.walk(self._root, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def local_path(self, name: str) -> Path:
        return self._root / name

    def local_folder(self, name: str) -> Path:
        with self._explained("write", name):
            self._make(self._root / name)
        return self._root / name

    def _make(self, folder: Path) -> None:
        if folder.is_dir():
            return
        self._make(folder.parent)
        try:
            folder.mkdir()
        except FileExistsError:
            _refresh(folder)
            if not folder.is_dir():
                raise
        self._share(folder, stat.S_ISGID | 0o077)
        _sync_folder(folder.parent)

    def _share(self, path: Path, bits: int) -> None:
        """On a shared volume, give other users the parent's permissions, whatever the umask."""
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            granted = path.parent.stat().st_mode
            if self._on_pvc or granted & stat.S_ISGID:
                path.chmod(stat.S_IMODE(path.stat().st_mode) | granted & bits)

    @contextlib.contextmanager
    def _replacing(
        self, name: str, place: Callable[[Path, Path], object] = Path.replace
    ) -> Iterator[Path]:
        target = self._root / name
        partial = target.with_name(PARTIAL + uuid.uuid4().hex)
        with self._explained("write", name):
            self._make(target.parent)
            try:
                yield partial
                self._share(partial, 0o044)
                _sync(partial)
                self._gate()
                place(partial, target)
            finally:
                partial.unlink(missing_ok=True)
            _sync_folder(target.parent)

    def _unless_missing(
        self, verb: str, name: str, action: Callable[[Path], Result]
    ) -> Result | None:
        """Return None for a missing file. Retry first, as NFS caches misses and gives ESTALE."""
        path, misses, stale = self._root / name, 0, 0
        with self._explained(verb, name):
            while True:
                try:
                    return action(path)
                except (FileNotFoundError, NotADirectoryError):
                    if (misses := misses + 1) == 2:
                        return None
                except OSError as error:
                    if error.errno != errno.ESTALE or (stale := stale + 1) == _STALE_TRIES:
                        raise
                _refresh(path)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = "Free some space there."
            elif error.errno in _NOT_SUPPORTED:
                fix = (
                    "That file system cannot rename or change files, as with Mountpoint for S3. "
                    "Use its bucket directly, as s3://BUCKET, or a volume such as NFS."
                )
            else:
                fix = f"Check that it is a folder that user {os.getuid()} may {verb} in."
            raise StorageError(
                f"Cannot {verb} {self.uri}/{name}: {error.strerror or error}.", fix=fix
            ) from error


def _refresh(path: Path) -> None:
    """Open the parent folder, which ends an NFS client's memory of a missing name."""
    try:
        os.scandir(path.parent).close()
    except OSError:
        if path.parent != path:
            _refresh(path.parent)
            with contextlib.suppress(OSError):
                os.scandir(path.parent).close()


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source.resolve(), target)
        # safetensors writes for its owner only, and the next step may be another user.
        target.chmod(0o644 | target.stat().st_mode)
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True


def _copy(source: Path, target: Path) -> None:
    """Copy a file, as a reflink or on the NFS server where the kernel can."""
    with contextlib.suppress(OSError, AttributeError), source.open("rb") as old:
        with target.open("wb") as new:
            while os.copy_file_range(old.fileno(), new.fileno(), 2**30):
                pass
        # Some file systems report an early end.
        if target.stat().st_size == os.fstat(old.fileno()).st_size > 0:
            return
    shutil.copyfile(source, target)


def _write_direct(descriptor: int, content: memoryview) -> int:
    """Write whole pages with O_DIRECT where that is possible, and return the bytes written.

    Filling the page cache would take a core from the training, and count as the pod's memory.
    """
    written, end = 0, len(content) - len(content) % PAGE_BYTES
    if end < _DIRECT_FROM_BYTES or not hasattr(os, "O_DIRECT"):
        return 0
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):  # The plain write that follows meets any real fault again.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while written < end:
            written += os.write(descriptor, content[written : min(written + _BLOCK_BYTES, end)])
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return written


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        _sync(path)

"""A store in a folder, which may be a mounted PVC."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob.contract.errors import StorageError


class FolderStore:
    def __init__(self, root: Path, uri: str) -> None:
        self._root, self.uri = root, uri

    def read(self, name: str, limit: int) -> bytes | None:
        with self._explained("read", name):
            try:
                with (self._root / name).open("rb") as file:
                    if os.fstat(file.fileno()).st_size > limit:
                        raise OSError(errno.EFBIG, f"It is over the limit of {limit:,} bytes")
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(name) as partial:
            partial.write_bytes(content)

    def upload(self, name: str, source: Path) -> None:
        with self._replacing(name) as partial:
            try:
                os.link(source.resolve(), partial)
                # safetensors writes for its owner only, and the next step may be another user.
                partial.chmod(0o644 | partial.stat().st_mode)
            except OSError:
                partial.unlink(missing_ok=True)
                shutil.copyfile(source, partial)

    def fetch(self, name: str, scratch: Path) -> Path | None:
        with self._explained("read", name):
            path = self._root / name
            return path if path.is_file() else None

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            (self._root / name).unlink(missing_ok=True)

    def clear(self, folder: str) -> None:
        with self._explained("delete", folder), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def local_path(self, name: str) -> Path:
        return self._root / name

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        target = self._root / name
        partial = target.with_name(f".partial-{uuid.uuid4().hex}")
        with self._explained("write", name):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                _sync(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            # Some network file systems cannot sync a folder.
            with contextlib.suppress(OSError):
                _sync(target.parent)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = "Free some space there."
            else:
                fix = f"Check that it is a folder that user {os.getuid()} may {verb} in."
            raise StorageError(
                f"Cannot {verb} {self.uri}/{name}: {error.strerror or error}.", fix=fix
            ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

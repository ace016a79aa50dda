"""Lists the data files under a folder, through its symbolic links, and notices changes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob.contract.errors import UsageError

Stamp = tuple[int, int]  # Size, and modification time in nanoseconds.
# File managers and Python leave these behind.
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__")


def is_data(*names: str) -> bool:
    """Return whether a path with these parts is neither hidden nor left behind by a tool."""
    return not any(name.startswith(".") or name.lower() in _LITTER for name in names)


def walk(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        if root.exists():
            raise UsageError(
                f"Cannot list {error.filename}: {error.strerror}.",
                fix="Give this user read permission.",
            )

    def leads_back(folder: Path) -> bool:
        return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.parents)

    for parent, folders, names in os.walk(root, onerror=fail, followlinks=True):
        folders[:] = [n for n in folders if is_data(n) and not leads_back(Path(parent, n))]
        yield from filter(Path.is_file, (Path(parent, name) for name in names if is_data(name)))


def stamp_of(path: Path) -> Stamp | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_size, status.st_mtime_ns
    return None

"""One interface to a folder, a PVC and S3."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.storage import settings
from kfp_trainjob.storage.backends.folder import FolderStore, Stat


class Store(Protocol):
    """Files under one URI, named with `/`. A write appears whole or not at all.

    One that is killed may leave a file named `.partial-HEX`. Deleting that frees all that it held.
    """

    uri: str

    def under(self, folder: str, gate: Callable[[], None] | None = None) -> "Store":
        """A folder of this store. `gate` is called just before each change, and may raise."""

    def read(self, name: str, limit: int) -> bytes | None:
        """None if there is no such file. More than `limit` bytes is an error."""

    def read_into(self, name: str, buffer: memoryview) -> int | None:
        """Returns the file's size, or None. The buffer is filled only if it has that size."""

    def fetch(self, name: str, scratch: Path) -> Path | None:
        """A path to read the file at, in place or under `scratch`. None if there is no file."""

    def write(self, name: str, content: bytes | memoryview) -> None: ...

    def create(self, name: str, content: bytes) -> bool:
        """Writes unless the file exists. Of several callers with different content, one wins."""

    def upload(self, name: str, source: Path, *, may_link: bool = False) -> None:
        """With `may_link`, the caller gives `source` up, and nothing can write to it any more."""

    def children(self, folder: str = "") -> list[str]:
        """The names directly in a folder, sorted. A folder's ends with `/`, and it may be empty."""

    def walk(self) -> list[str]:
        """Every file, at any depth."""

    def stat_all(self) -> dict[str, Stat]:
        """Every file, at any depth, with its size and when it was written."""

    def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""

    def clear(self, folder: str) -> None:
        """Deletes everything under a folder, if it exists."""

    def remove_empty_folders(self) -> None:
        """This one too."""

    def local_path(self, name: str) -> Path | None:
        """Where `name` is on this machine's file system, if it is."""

    def local_folder(self, name: str) -> Path | None:
        """The same for a folder, which is made."""


def open_store(uri: str | os.PathLike[str]) -> Store:
    location = uris.parse(uri, settings.current().storage)
    if location.scheme == "s3":
        # A node installs boto3 only when it turns out to need it.
        from kfp_trainjob.storage.backends.s3 import S3Store

        return S3Store(location)
    return FolderStore(mounted_path(location), str(location), on_claim=location.scheme == "pvc")


def mounted_path(location: uris.Location) -> Path:
    if location.scheme == "folder":
        return Path(location.path)
    if not os.path.isdir(location.mount):
        raise UsageError(
            f"{location} cannot be reached: the claim {location.host!r} is not mounted here.",
            fix="Only pods of a pipeline whose storage is on that claim have it. "
            "From anywhere else, use a folder or s3://.",
        )
    return Path(location.mount, location.path)


def check_writable(uri: str) -> None:
    """Finds out now what would otherwise fail after hours of training."""
    store, name = open_store(uri), f".probe-{uuid.uuid4().hex}"
    try:
        store.write(name, b"")
        store.delete(name)
        store.read(name, 0)  # Without the right to list, AWS refuses what is only missing.
    except StorageError as error:
        raise UsageError(
            f"The storage {store.uri} is not writable. {error.message}",
            fix=f"{error.fix} Or choose other storage, with --storage or in the site file.",
        ) from error

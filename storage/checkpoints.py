"""The commit protocol: files first, the manifest last, and digests checked on every read."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kfp_trainjob.contract.errors import IntegrityError, StorageError, UsageError
from kfp_trainjob.contract.records import MANIFEST, MAX_MANIFEST_BYTES, File, Manifest
from kfp_trainjob.storage.store import Store, open_store


def measure(path: Path) -> File:
    digest, size = hashlib.sha256(), 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
                size += len(block)
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror}.",
            fix=f"Check that user {os.getuid()} may read it.",
        ) from error
    return File(size, digest.hexdigest())


def publish(store: Store, files: Mapping[str, Path]) -> dict[str, File]:
    """Stores files. They mean nothing to a reader until `commit`."""
    entries = {}
    for name, path in files.items():
        entries[name] = measure(path)
        store.upload(name, path)
    return entries


def commit(store: Store, manifest: Manifest) -> None:
    store.write(MANIFEST, manifest.dumps())


def read_manifest(store: Store) -> Manifest | None:
    content = store.read(MANIFEST, MAX_MANIFEST_BYTES)
    return None if content is None else Manifest.loads(content, store.uri)


def fetch_verified(store: Store, files: Mapping[str, File], scratch: Path) -> dict[str, Path]:
    paths = {}
    for name, expected in files.items():
        path = store.fetch(name, scratch)
        if path is None:
            raise _damaged(store, f"{name} is missing")
        found = measure(path)
        if found.size != expected.size:
            raise _damaged(store, f"{name} has {found.size:,} bytes, not {expected.size:,}")
        if found != expected:
            raise _damaged(store, f"{name} does not match its SHA-256 digest")
        paths[name] = path
    return paths


def _damaged(store: Store, why: str) -> IntegrityError:
    return IntegrityError(
        f"{store.uri} is damaged: {why}.",
        fix="Restore the file from a copy, or run the step that made it again.",
    )


@dataclass(frozen=True)
class Committed:
    """A checkpoint or an export."""

    store: Store
    manifest: Manifest

    @classmethod
    def open(cls, uri: str | os.PathLike[str]) -> "Committed":
        store = open_store(uri)
        manifest = read_manifest(store)
        if manifest is None:
            raise UsageError(
                f"There is no checkpoint or export at {store.uri}: it has no {MANIFEST}.",
                fix="Give the checkpoint_uri or model_uri of a step that finished.",
            )
        return cls(store, manifest)

    def fetch(self, names: Iterable[str], scratch: Path) -> dict[str, Path]:
        wanted = {name: self.manifest.files[name] for name in names}
        return fetch_verified(self.store, wanted, scratch)

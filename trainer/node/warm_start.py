"""Fetches the weights that a job starts from. It needs no torch."""

import contextlib
import json
import os
from pathlib import Path

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import IntegrityError
from kfp_trainjob.contract.manifest_details import Details, Reference
from kfp_trainjob.storage.backends.base import Store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed


def fetch(source: Committed, folder: Path) -> Reference:
    """Puts a verified copy in `folder`, and returns the manifest's `parent`."""
    manifest = source.manifest
    names = [name for name in manifest.files if name != checkpoint_manifest.CODE]
    if manifest.kind == "export":
        formats = manifest.details.formats
        names = [
            name
            for each in formats.keys() & checkpoint_manifest.LOADABLE
            for name in formats[each].files
        ]
    elif resume := manifest.details.resume:
        wanted = ("rank-", *(f"{key}.rank-" for key in resume.modules))
        names = [name for name in names if name.startswith(wanted)]
    source.copy_to(folder, names)
    return source.reference


def newest_save(job: Store) -> Details | None:
    """Return the details of a save of the job, which can then do without its warm start."""
    for store in series.of_job(job):
        for entry in series.entries(store):
            with contextlib.suppress(IntegrityError):
                if manifest := commit_protocol.read_manifest(store.under(entry.name)):
                    return manifest.details
    return None


def watch(folder: Path) -> None:
    """Clear the copy's access times, if this file system keeps them, so that a read shows."""
    probe = folder / checkpoint_manifest.MANIFEST
    paths = [path for path in folder.rglob("*") if path.is_file() and path != probe]
    for path in [probe, *paths]:
        os.utime(path, ns=(0, path.stat().st_mtime_ns))
    probe.read_bytes()
    if probe.stat().st_atime_ns:
        _list_of(folder).write_text(json.dumps(list(map(str, paths))))


def was_used(folder: Path) -> bool:
    """False only where it is known that no file has been read, linked or moved since `watch`."""
    try:
        stats = [os.stat(path) for path in json.loads(_list_of(folder).read_text())]
    except OSError:
        return True
    return any(stat.st_atime_ns or stat.st_nlink > 1 for stat in stats)


def _list_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.watched")

"""Fetches the weights that a job starts from. It needs no torch."""

from pathlib import Path

from kfp_trainjob.contract import records
from kfp_trainjob.storage.checkpoints import Committed


def fetch(uri: str, folder: Path) -> dict[str, str]:
    """Puts a verified copy in `folder`, and returns the manifest's `parent`."""
    source = Committed.open(uri).with_weights()
    manifest = source.manifest
    names = [name for name in manifest.files if name != records.CODE]
    if manifest.kind == "export":
        formats = manifest.details["formats"]
        names = [
            name for each in formats.keys() & records.LOADABLE for name in formats[each]["files"]
        ]
    elif resume := manifest.details.get("resume"):
        wanted = ("rank-", *(f"{key}.rank-" for key in resume["modules"]))
        names = [name for name in names if name.startswith(wanted)]
    source.copy_to(folder, names)
    return source.reference

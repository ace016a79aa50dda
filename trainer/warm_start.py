"""Finds and fetches the weights that a job starts from. It needs no torch."""

from pathlib import Path

from kfp_trainjob.contract import records
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.storage.checkpoints import Committed


def locate(uri: str) -> Committed:
    """An export without safetensors stands for the checkpoint that it was made from."""
    source = Committed.open(uri)
    if source.manifest.kind != "export" or any(".safetensors" in n for n in source.manifest.files):
        return source
    origin = source.manifest.details["source"]
    try:
        found = Committed.open(origin["uri"])
        if found.manifest.digest == origin["digest"]:
            return found
        why = "It has been replaced."
    except Error as error:
        why = error.message
    raise UsageError(
        f"The export {uri} holds no safetensors, and its checkpoint cannot be used. {why}",
        fix='Start from a checkpoint, or from an export whose formats have "safetensors".',
    )


def fetch(uri: str, folder: Path) -> dict[str, str]:
    """Puts a verified copy in `folder`, and returns the manifest's `parent`."""
    source = locate(uri)
    manifest = source.manifest
    names = [name for name in manifest.files if name != records.CODE]
    if manifest.kind == "export":
        names = [name for name in names if ".safetensors" in name]
    elif resume := manifest.details.get("resume"):
        wanted = ("rank-", *(f"{key}.rank-" for key in resume["modules"]))
        names = [name for name in names if name.startswith(wanted)]
    source.copy_to(folder, names)
    return {"uri": source.store.uri, "digest": manifest.digest}

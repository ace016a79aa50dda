"""Computes one digest of the data at some locations. It covers each file's name and content."""

from collections.abc import Sequence
from dataclasses import dataclass

from kfp_trainjob.contract import checkpoint_manifest, uris
from kfp_trainjob.contract.checkpoint_manifest import File
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage import file_tree, parallel
from kfp_trainjob.storage.backends.base import mounted_path
from kfp_trainjob.storage.checkpoints import commit_protocol


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    files: int
    size: int


def compute(locations: Sequence[uris.Location]) -> Fingerprint:
    """Hash a folder's files in full. In S3, use the sizes and ETags of the listing."""
    found = [_files(location) for location in locations]
    listed = [{name: vars(file) for name, file in files.items()} for files in found]
    sizes = [file.size for files in found for file in files.values()]
    return Fingerprint(checkpoint_manifest.digest_of(listed), len(sizes), sum(sizes))


def _files(location: uris.Location) -> dict[str, File]:
    if location.scheme == "s3":
        from kfp_trainjob.storage.backends.s3 import S3Store

        tags = S3Store(location).etags()
        files = {n: File(*tag) for n, tag in tags.items() if file_tree.is_data(*n.split("/"))}
    else:
        root = mounted_path(location)
        paths = [root] if root.is_file() else list(file_tree.walk(root))
        measured = parallel.each(commit_protocol.measure, paths, threads=8)
        files = {str(p.relative_to(root)): file for p, file in zip(paths, measured, strict=True)}
    if not files:
        raise UsageError(
            f"There is no data at {location}.",
            fix="Correct the location. On a cluster, a folder must be on the storage's PVC or "
            "in one of the training's mounts.",
        )
    return files

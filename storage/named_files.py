"""Computes digests of the files that a job's arguments name. An argument may name no file."""

import glob
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.checkpoint_manifest import digest_of
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.storage import file_tree, parallel
from kfp_trainjob.storage.backends.base import mounted_path
from kfp_trainjob.storage.checkpoints import commit_protocol

# A job reads at most this much of one path before it starts.
_MAX_BYTES, _MAX_FILES = 2**30, 10_000
_SAMPLED_FILES, _SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 16, 2**16
_SYSTEM = ("/dev", "/proc", "/sys")

Files = dict[str, Path]


def content_digest(word: str, storage: str) -> str | None:
    """Return a digest of all the names and bytes, or None if there are no files."""
    return _digest(word, storage, _whole)


def sampled_digest(word: str, storage: str, *, with_times: bool) -> str | None:
    """Return a digest like `content_digest`, but hash only a sample of the bytes of large data.

    Every name and size counts. `with_times` adds the modification times, after a space.
    """

    def take(files: Files) -> str:
        sizes = {name: path.stat().st_size for name, path in files.items()}
        if len(sizes) <= _MAX_FILES and sum(sizes.values()) <= _MAX_BYTES:
            return _whole(files)
        chosen = list(files)[:: -(-len(files) // _SAMPLED_FILES)]
        digest = digest_of([sizes, [_sample(files[name], sizes[name]) for name in chosen]])
        return f"{digest} {_times(files)}" if with_times else digest

    return _digest(word, storage, take)


def mtime_digest(word: str, storage: str) -> str | None:
    """Return a digest that changes with any write, and that reads no file."""
    return _digest(word, storage, _times)


def differ(first: str, second: str) -> bool:
    """Compare two results of `sampled_digest`. Modification times count if both have them."""
    return any(a != b for a, b in zip(first.split(), second.split(), strict=False))


def _digest(word: str, storage: str, take: Callable[[Files], str]) -> str | None:
    """Raise StorageError if the argument names something that cannot be read."""
    home = uris.parse(storage)
    try:
        location = uris.parse(word, home)
        root = None if location.scheme == "s3" else mounted_path(location)
    except UsageError:
        return None
    try:
        if root is None:
            return _in_s3(location)
        files = _files(root, None if home.scheme == "s3" else mounted_path(home))
        return take(files) if files else None
    except (OSError, UsageError) as error:
        raise StorageError(str(error)) from error


def _in_s3(location: uris.Location) -> str | None:
    if importlib.util.find_spec("boto3") is None:
        raise StorageError("Listing S3 needs boto3.")
    from kfp_trainjob.storage.backends.s3 import S3Store

    tags = S3Store(location).etags()
    return digest_of(tags) if tags else None


def _files(root: Path, storage: Path | None) -> Files:
    is_scratch = str(root) in ("/", tempfile.gettempdir(), os.path.expanduser("~"))
    if is_scratch or any(map(root.is_relative_to, _SYSTEM)):
        return {}
    if os.path.isfile(root):
        return {"": root}
    if not os.path.isdir(root):
        matches = glob.glob(str(root), recursive=True) if "*" in str(root) else []
        return {name: Path(name) for name in sorted(matches) if os.path.isfile(name)}
    paths = sorted(file_tree.walk(root))
    if storage and storage.is_relative_to(root):  # Every run changes the storage.
        paths = [path for path in paths if not path.is_relative_to(storage)]
    return {str(path.relative_to(root)): path for path in paths}


def _whole(files: Files) -> str:
    measured = parallel.each(commit_protocol.measure, list(files.values()), threads=8)
    return digest_of([list(files), [file.sha256 for file in measured]])


def _times(files: Files) -> str:
    stats = ((name, path.stat()) for name, path in files.items())
    return digest_of([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _sample(path: Path, size: int) -> str:
    digest, last = hashlib.sha256(), max(size - _BLOCK_BYTES, 0)
    starts = {last * number // (_SAMPLED_BLOCKS - 1) for number in range(_SAMPLED_BLOCKS)}
    with path.open("rb") as file:
        for start in sorted(starts):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()

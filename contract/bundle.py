"""Packs a user's code for shipping to a job. The same files always give the same bytes."""

import gzip
import hashlib
import io
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.uris import is_inside

MAX_ENCODED_BYTES = 64 * 1024
MAX_UNPACKED_BYTES = 16 * 1024 * 1024
_FIX = (
    "Leave files behind with exclude=. Give data by its path, or through mounts=. "
    "Put larger code in image= or packages=."
)


def too_large(sizes: Mapping[str, int], amount: str) -> UsageError:
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[:3]
    listed = ", ".join(f"{name} ({-(-sizes[name] // 1024)} KiB)" for name in largest)
    return UsageError(
        f"The code is too large: {amount}, and the limit is {MAX_ENCODED_BYTES // 1024} KiB "
        f"compressed and encoded. Its largest files: {listed}.",
        fix=_FIX,
    )


def pack(files: Mapping[str, bytes]) -> bytes:
    """Return an archive that fits into a pipeline."""
    packed = archive_of(files)
    if (encoded := -(-len(packed) // 3) * 4) > MAX_ENCODED_BYTES:
        sizes = {name: len(content) for name, content in files.items()}
        raise too_large(sizes, f"it takes {-(-encoded // 1024)} KiB")
    return packed


def archive_of(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def read(bundle: bytes) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    total = 0
    try:
        with tarfile.open(fileobj=io.BytesIO(bundle), mode="r:gz") as archive:
            for entry in archive:
                if entry.isdir():
                    continue
                name = entry.name.removeprefix("./")
                total += entry.size
                content = archive.extractfile(entry) if entry.isfile() else None
                if content is None or not is_inside(name):
                    raise tarfile.TarError(f"{entry.name!r} is not a plain file inside it")
                if total > MAX_UNPACKED_BYTES:
                    raise tarfile.TarError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB")
                files[name] = content.read()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"The code bundle cannot be read: {error}.", fix="Compile the pipeline again."
        ) from error
    return files


def unpack(bundle: bytes, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in read(bundle).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        # Modes differ between checkouts, so the content decides.
        if content.startswith(b"#!"):
            path.chmod(0o755)


def digest(bundle: bytes) -> str:
    """Hash the files and not the archive, whose bytes depend on the version of zlib."""
    total = hashlib.sha256()
    for name, content in sorted(read(bundle).items()):
        total.update(name.encode(errors="surrogateescape") + b"\0")
        total.update(hashlib.sha256(content).digest())
    return f"sha256:{total.hexdigest()}"

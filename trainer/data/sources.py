"""Brings a data set or a model to this machine's disk, once however many ranks ask."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from kfp_trainjob.contract import env, records, uris
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.contract.log import count, say, size
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.fingerprint import counts
from kfp_trainjob.storage.store import mounted_path
from kfp_trainjob.trainer.scratch import cache_dir, cached

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def fetch(uri: str) -> Path:
    """A file or a folder. An archive stands for what it holds."""
    location = uris.parse(uri)
    path = _from_s3(location) if location.scheme == "s3" else mounted_path(location)
    if not path.exists():
        raise _absent(location)
    if path.is_file() and path.name.lower().endswith(_ARCHIVES):
        return cached(f"unpacked/{stamp([path])}", lambda folder: _unpack(path, folder))
    return path


def check(uri: str) -> None:
    location = uris.parse(uri)
    if location.scheme != "s3" and not mounted_path(location).exists():
        raise _absent(location)


def stamp(paths: list[Path], *more: object) -> str:
    """Changes when one of the files does."""
    stats = ((str(path), path.stat()) for path in paths)
    return records.digest_of([more, [(n, s.st_size, s.st_mtime_ns) for n, s in stats]])[7:31]


def shared_cache() -> Path:
    """For downloads: on the storage's claim if there is one, so that they outlive the pod."""
    storage = os.environ.get(env.STORAGE, "")
    return (
        mounted_path(uris.parse(storage)) / "cache" if storage.startswith("pvc:") else cache_dir()
    )


def direct_model_caches() -> None:
    """Before the hub's client is imported. A laptop keeps its own."""
    if os.environ.get(env.STORAGE, "").startswith("pvc:") or not os.access(Path.home(), os.W_OK):
        os.environ.setdefault("HF_HOME", str(shared_cache() / "huggingface"))
        os.environ.setdefault("TORCH_HOME", str(shared_cache() / "torch"))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _absent(location: uris.Location) -> UsageError:
    return UsageError(
        f"There is nothing at {location}.",
        fix="Correct it. On a cluster, give s3://, or a path on the storage's claim or in mounts.",
    )


def _from_s3(location: uris.Location) -> Path:
    from kfp_trainjob.storage.s3 import S3Store

    tags = {n: tag for n, tag in S3Store(location).tagged().items() if counts(*n.split("/"))}
    if not tags:
        raise _absent(location)
    parent, _, own = location.path.rpartition("/")
    store = S3Store(uris.parse(f"s3://{location.host}/{parent}") if "" in tags else location)
    names = [own] if "" in tags else [name for name in tags if "" not in name.split("/")]

    def fill(folder: Path) -> None:
        total = sum(tag[0] for tag in tags.values())
        _check_room(folder, total, str(location))
        say(f"Fetching {count(len(names), 'file')}, {size(total)}, from {location}")
        if not all(parallel.each(lambda name: store.fetch(name, folder), names, threads=8)):
            raise StorageError(f"{location} changed while it was read.", fix="Run it again.")

    folder = cached(f"fetched/{records.digest_of([str(location), tags])[7:31]}", fill)
    return folder / own if "" in tags else folder


def _check_room(folder: Path, needed: int, what: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{what} needs {size(needed)} on this machine, which has {size(free)} free.",
            fix=f"Give the data as a folder on a claim, or set ${env.CACHE} to a larger disk.",
        )


def _unpack(archive: Path, folder: Path) -> None:
    try:
        for name, length, content in _members(archive):
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if parts and counts(*parts):  # Which also leaves out "..".
                _check_room(folder, length, archive.name)
                (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UsageError(
            f"Cannot unpack {archive.name}: {str(error).splitlines()[0]}",
            fix="Copy it again, or unpack it yourself.",
        ) from error


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Plain files only: a link could lead out of the folder."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in (info for info in zipped.infolist() if not info.is_dir()):
                with zipped.open(info) as opened:
                    yield _name_of(info), info.file_size, opened
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, member.size, content


def _name_of(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names, and does not say so."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename

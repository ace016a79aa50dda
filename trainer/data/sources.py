"""Brings a data set or a model to this machine's disk, once however many ranks ask."""

import io
import os
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from kfp_trainjob.contract import checkpoint_manifest, env, layout, uris
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.contract.util.formatting import count, size
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends.base import mounted_path
from kfp_trainjob.storage.file_tree import is_data
from kfp_trainjob.trainer.data.summary import Summary
from kfp_trainjob.trainer.data.text import hub
from kfp_trainjob.trainer.runtime import cache
from kfp_trainjob.trainer.runtime.writable_dirs import cache_dir

MAX_NAMES, MAX_DEPTH = 20_000_000, 100
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_NAME_THE_ENCODING = 'Name it, such as encoding="cp850", or unpack the archive yourself.'
_UTF_8_FLAG = 0x800
_MAX_LINKS_IN_A_ROW = 40  # As in Linux.

Members = Iterator[tuple[str, int, IO[bytes]]]  # Each file's name, size and content.


@dataclass(frozen=True)
class Listing:
    """All that a file or a folder holds, by relative names."""

    root: Path
    files: dict[str, Path]
    hidden: list[str]
    broken: list[str]  # Links that lead to no file, and whatever else is neither file nor folder.

    def stamp(self, *more: object) -> str:
        return stamp(list(self.files.values()), str(self.root), self.hidden, self.broken, *more)

    def count_passed_over(self, summary: Summary) -> None:
        for name in self.hidden:
            summary.leave_out("name", "hidden, or a file manager's", name)
        for name in self.broken:
            summary.leave_out("link", "leads to no file", name)


def listed(root: Path) -> Listing:
    if not root.is_dir():
        return Listing(root.parent, {root.name: root}, [], [])
    found, seen = Listing(root, {}, [], []), 0

    def visit(folder: Path, above: frozenset[Path]) -> None:
        nonlocal seen
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise UsageError(
                f"Cannot list {folder}: {error.strerror}.", fix="Allow that."
            ) from error
        if (seen := seen + len(paths)) > MAX_NAMES:
            raise UsageError(
                f"{root} holds over {MAX_NAMES:,} files and folders, which is the limit.",
                fix="Give the folder of the data alone, or read the data in a recipe of your own.",
            )
        if len(folder.parts) - len(root.parts) > MAX_DEPTH:
            raise UsageError(
                f"{root} has folders over {MAX_DEPTH} levels deep, which is the limit.",
                fix="Give the folder of the data alone.",
            )
        for path in paths:
            name = path.relative_to(root).as_posix()
            if not is_data(path.name):
                found.hidden.append(name)
            elif path.is_file():
                found.files[name] = path
            elif path.is_dir() and path.resolve() not in above:
                visit(path, above | {path.resolve()})
            else:
                found.broken.append(name)

    visit(root, frozenset([root.resolve(), *root.resolve().parents]))
    return found


def fetch(uri: str, encoding: str = "", *, with_links: bool = True) -> Path:
    """Return a file or a folder. An archive stands for what it holds.

    `encoding` is that of the names in a zip file which does not state it.
    """
    location = uris.parse(uri)
    path = _from_s3(location) if location.scheme == "s3" else mounted_path(location)
    if not path.exists():
        raise _absent(location)
    if path.is_file() and path.name.lower().endswith(_ARCHIVES):

        def fill(folder: Path) -> None:
            is_zip = path.suffix.lower() == ".zip"
            _unpack(path, _of_zip(path, encoding) if is_zip else _of_tar(path, with_links), folder)

        return cache.cached(f"unpacked/{key(uri, encoding, with_links)}", fill, stamp([path]))
    return path


def key(uri: str, *settings: object) -> str:
    """Return what names a source and a way to read it, and stays when its content changes."""
    return stamp([], uri if uri.startswith(hub.SCHEME) else str(uris.parse(uri)), *settings)


def check(uri: str) -> None:
    location = uris.parse(uri)
    if location.scheme != "s3" and not mounted_path(location).exists():
        raise _absent(location)


def stamp(paths: list[Path], *more: object) -> str:
    """Changes when one of the files does."""
    stats = ((str(path), path.stat()) for path in paths)
    return checkpoint_manifest.digest_of([more, [(n, s.st_size, s.st_mtime_ns) for n, s in stats]])[
        7:31
    ]


def shared_cache() -> Path:
    """For downloads: on the storage's claim if there is one, so that they outlive the pod."""
    storage = os.environ.get(env.STORAGE, "")
    return (
        mounted_path(uris.parse(storage)) / layout.CACHE
        if storage.startswith("pvc:")
        else cache_dir()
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
    from kfp_trainjob.storage.backends.s3 import S3Store

    tags = {n: tag for n, tag in S3Store(location).tagged().items() if is_data(*n.split("/"))}
    if not tags:
        raise _absent(location)
    parent, _, own = location.path.rpartition("/")
    store = S3Store(uris.parse(f"s3://{location.host}/{parent}") if "" in tags else location)
    names = [own] if "" in tags else [name for name in tags if "" not in name.split("/")]

    def fill(folder: Path) -> None:
        total = sum(tag[0] for tag in tags.values())
        _check_room(folder, total, str(location))
        logger.info(f"Fetching {count(len(names), 'file')}, {size(total)}, from {location}")
        if not all(parallel.each(lambda name: store.fetch(name, folder), names, threads=8)):
            raise StorageError(f"{location} changed while it was read.", fix="Run it again.")

    folder = cache.cached(f"fetched/{key(str(location))}", fill, stamp([], tags))
    return folder / own if "" in tags else folder


def _check_room(folder: Path, needed: int, what: str) -> None:
    usage = shutil.disk_usage(folder)
    if usage.free < needed <= usage.total:
        cache.make_room(needed)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{what} needs {size(needed)} on this machine, which has {size(free)} free.",
            fix=f"Give the data as a folder on a claim, or set ${env.CACHE} to a larger disk.",
        )


def _unpack(archive: Path, members: Members, folder: Path) -> None:
    try:
        for name, length, content in members:
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if parts and is_data(*parts):  # Which also leaves out "..".
                _check_room(folder, length, archive.name)
                (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UsageError(
            f"Cannot unpack {archive.name}: {str(error).splitlines()[0]}",
            fix="Copy it again, or unpack it yourself.",
        ) from error


def _of_tar(archive: Path, with_links: bool) -> Members:
    """A link becomes a copy, as it could lead out of the folder. If it does, the copy is empty."""
    # tarfile would search all members for each link, and decompress from the start again.
    members: dict[str, tarfile.TarInfo] = {}
    links: dict[str, tarfile.TarInfo] = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            name = posixpath.normpath(member.name)
            links.pop(name, None)
            if member.isfile():
                yield member.name, member.size, tar.extractfile(member) or io.BytesIO()
            elif with_links and (member.islnk() or member.issym()):
                links[name] = member
            # A hard link is to what has that name so far.
            linked = members.get(posixpath.normpath(member.linkname)) if member.islnk() else None
            members[name] = linked or member
        copies: dict[tarfile.TarInfo | None, list[str]] = {}
        for name, link in links.items():
            copies.setdefault(_file_behind(members[name], members), []).append(link.name)
        for name in copies.pop(None, []):
            yield name, 0, io.BytesIO()
        for target in sorted(filter(None, copies), key=lambda each: each.offset):
            with tempfile.SpooledTemporaryFile(2**24, dir=str(cache_dir())) as content:
                shutil.copyfileobj(tar.extractfile(target) or io.BytesIO(), content)
                for name in copies[target]:
                    content.seek(0)
                    yield name, target.size, content


def _file_behind(
    member: tarfile.TarInfo | None, members: Mapping[str, tarfile.TarInfo]
) -> tarfile.TarInfo | None:
    for _ in range(_MAX_LINKS_IN_A_ROW):
        if member and member.issym():
            target = f"{posixpath.dirname(member.name) or '.'}/{member.linkname}"
            member = members.get(posixpath.normpath(target))
    return member if member and member.isfile() else None


def _of_zip(archive: Path, encoding: str) -> Members:
    with zipfile.ZipFile(archive) as zipped:
        files = [info for info in zipped.infolist() if not info.is_dir()]
        # zipfile reads a name whose encoding is not stated as cp437, which keeps its bytes.
        raw = {
            info: info.filename.encode("cp437")
            for info in files
            if not (info.flag_bits & _UTF_8_FLAG or info.filename.isascii())
            and info.filename == info.orig_filename
        }
        what = f"the names in {archive.name}"
        if raw and not encoding:
            encoding = decoding.encoding_of(b"\n".join(raw.values()), what, _NAME_THE_ENCODING)
        for info in files:
            try:
                name = raw[info].decode(encoding) if info in raw else info.filename
            except UnicodeError as error:
                message = f"The encoding of {what} is not {encoding}."
                raise UsageError(message, fix=_NAME_THE_ENCODING) from error
            with zipped.open(info) as opened:
                yield name, info.file_size, opened

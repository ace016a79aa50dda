"""Unpacks a user's zip or tar file, without writing anything outside the target folder."""

import io
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.contract.util.formatting import size
from kfp_trainjob.storage.file_tree import is_data
from kfp_trainjob.trainer.runtime import cache
from kfp_trainjob.trainer.runtime.writable_dirs import cache_dir

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_NAME_THE_ENCODING = 'Name the encoding, such as encoding="cp850", or unpack the archive yourself.'
_UTF_8_FLAG = 0x800
_MAX_LINKS_IN_A_ROW = 40  # Linux has the same limit.

Members = Iterator[tuple[str, int, IO[bytes]]]  # Each file's name, size and content.


def check_free_space(folder: Path, needed: int, what: str) -> None:
    usage = shutil.disk_usage(folder)
    if usage.free < needed <= usage.total:
        cache.make_room(needed)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{what} needs {size(needed)} on this machine, which has {size(free)} free.",
            fix=f"Give the data as a folder on a PVC, or set ${env.CACHE} to a larger disk.",
        )


def unpack(archive: Path, folder: Path, *, encoding: str, with_links: bool) -> None:
    """Unpack the data files. `encoding` is used for zip file names that do not state theirs."""
    is_zip = archive.suffix.lower() == ".zip"
    members = _zip_members(archive, encoding) if is_zip else _tar_members(archive, with_links)
    try:
        for name, length, content in members:
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if parts and is_data(*parts):  # That also excludes "..".
                check_free_space(folder, length, archive.name)
                (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UsageError(
            f"Cannot unpack {archive.name}: {str(error).splitlines()[0]}",
            fix="Copy the archive again, or unpack it yourself.",
        ) from error


def _tar_members(archive: Path, with_links: bool) -> Members:
    """Yield links as copies, so that none leads out of the folder. Such a link's copy is empty."""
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
            # A hard link refers to the latest earlier member with that name.
            linked = members.get(posixpath.normpath(member.linkname)) if member.islnk() else None
            members[name] = linked or member
        copies: dict[tarfile.TarInfo | None, list[str]] = {}
        for name, link in links.items():
            copies.setdefault(_resolve_link(members[name], members), []).append(link.name)
        for name in copies.pop(None, []):
            yield name, 0, io.BytesIO()
        for target in sorted(filter(None, copies), key=lambda each: each.offset):
            with tempfile.SpooledTemporaryFile(2**24, dir=str(cache_dir())) as content:
                shutil.copyfileobj(tar.extractfile(target) or io.BytesIO(), content)
                for name in copies[target]:
                    content.seek(0)
                    yield name, target.size, content


def _resolve_link(
    member: tarfile.TarInfo | None, members: Mapping[str, tarfile.TarInfo]
) -> tarfile.TarInfo | None:
    for _ in range(_MAX_LINKS_IN_A_ROW):
        if member and member.issym():
            target = f"{posixpath.dirname(member.name) or '.'}/{member.linkname}"
            member = members.get(posixpath.normpath(target))
    return member if member and member.isfile() else None


def _zip_members(archive: Path, encoding: str) -> Members:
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

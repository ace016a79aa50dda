"""Reads the IDX files of MNIST and similar datasets, gzipped or not."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from kfp_trainjob.contract.errors import UsageError

MAX_BYTES = 2 * 1024**3
_UNSIGNED_BYTES = b"\0\0\x08"


@dataclass(frozen=True)
class IdxArray:
    shape: tuple[int, ...]
    values: bytes


def find(folder: Path, name: str) -> Path | None:
    """Find a file under its published name, or as unpacking tools and torchvision rename it."""
    for place in (folder, folder / "raw", folder / "FashionMNIST" / "raw"):
        for path in sorted(place.glob("*")):
            if path.name.lower().removesuffix(".gz").replace(".", "-") == name and path.is_file():
                return path
    return None


def read(path: Path, fix: str) -> IdxArray:
    def damaged(why: str) -> UsageError:
        return UsageError(f"The data file {path} cannot be used: {why}.", fix=fix)

    try:
        with path.open("rb") as raw:
            # Detect gzip by content, since browsers unpack a download and keep its name.
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic = stream.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or magic[3] == 0:
                raise damaged("it is not an IDX file of bytes")
            shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
            size = math.prod(shape)
            if size > MAX_BYTES:
                raise damaged(f"it claims more than the limit of {MAX_BYTES >> 30} GiB")
            values = stream.read(size + 1)
    except (EOFError, struct.error) as error:
        raise damaged("it is truncated") from error
    except (OSError, zlib.error) as error:
        raise damaged(str(error)) from error
    if len(values) < size:
        raise damaged(f"it is truncated, with {len(values):,} of {size:,} values")
    if len(values) > size:
        raise damaged("it is longer than its header says")
    return IdxArray(shape, values)

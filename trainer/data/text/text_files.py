"""Reads a user's text file, which may be compressed, line by line and strictly."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding

MAX_LINE = 2**26  # In characters.
NAME_THE_ENCODING = 'Name its encoding, such as encoding="cp1252", or save it as UTF-8.'
_OPENERS: dict[bytes, Callable[[Path, str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zX": lzma.open,
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str) -> None:
        self.path, self.name = path, name
        with binary(path, name) as file:
            sample = file.read(1 if encoding else decoding.SAMPLE_BYTES)
        self.encoding = encoding or decoding.encoding_of(sample or b" ", name, NAME_THE_ENCODING)

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.pieces(MAX_LINE + 1), 1):
            if len(line) - line.endswith("\n") > MAX_LINE:
                raise UsageError(
                    f"{self.name}, line {number}, has over {MAX_LINE >> 20} Mi characters, which "
                    "is the limit.",
                    fix="Give each row a line of its own, as in JSON Lines.",
                )
            yield line.lstrip("\ufeff")

    def first_character(self) -> str:
        pieces = (piece.lstrip("\ufeff").lstrip() for piece in self.pieces(4096))
        return next(filter(None, pieces), "")[:1]

    def whole(self) -> str:
        return "".join(piece.lstrip("\ufeff") for piece in self.pieces(-1))

    def pieces(self, longest: int) -> Iterator[str]:
        """Yield the lines, and split any line that is longer than `longest`, unless that is -1."""
        with binary(self.path, self.name) as file:
            number = 0
            # Bad bytes are let through and then looked for, so that the error has their line.
            with contextlib.suppress(UnicodeError):
                text = io.TextIOWrapper(file, self.encoding, "surrogateescape")
                while line := text.readline(longest):
                    if not line.isascii() and _UNDECODED.search(line):
                        break
                    number += line.endswith("\n")
                    yield line
                else:
                    return
        raise UsageError(
            f"{self.name}, line {number + 1}, is not {self.encoding}.", fix=NAME_THE_ENCODING
        )


@contextlib.contextmanager
def binary(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        opener = next((o for magic, o in _OPENERS.items() if start.startswith(magic)), open)
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {name}: {error}", fix="Copy the file again.") from error


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise UsageError(
            f"There is no encoding {encoding!r}.",
            fix="Give one of Python's names as encoding, such as utf-8, cp1252 or gb18030.",
        ) from error

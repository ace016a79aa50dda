"""Turns the bytes of a user's file into text. Every reader of such files comes here."""

import codecs
from collections.abc import Sequence

from kfp_trainjob.contract.errors import UsageError

# Of a larger file, this much of its start decides.
SAMPLE_BYTES = 64 * 1024 * 1024
# A file of settings is nearly all ASCII, which says nothing about its code page: chardet reads
# "à la" there as Cyrillic, and "Łódź" as Windows-1252, both with enough confidence. So such a
# file is read only in the encodings that its format has.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16")
WESTERN = (*UNICODE, "cp1252")
_ALL = (*WESTERN, "cp1250", "cp1251", "cp1254", "cp932", "gb18030")
# Small tables that were read rightly had at least this, and misread ones 0.021 at most.
_LEAST_CONFIDENCE = 0.025
SAVE_AS_UTF_8 = "Save it as UTF-8."


def encoding_of(
    content: bytes, name: str, fix: str = SAVE_AS_UTF_8, *, among: Sequence[str] = _ALL
) -> str:
    """Return the encoding of a file, from all of its bytes or from its first `SAMPLE_BYTES`."""
    # Loading chardet takes 0.4 s. What follows the sample of an ASCII file may well be UTF-8.
    if content.isascii() and b"\0" not in content:
        return "utf-8"
    import chardet

    found = chardet.detect(
        content, max_bytes=len(content), include_encodings=among, no_match_encoding="utf-8"
    )
    least = _LEAST_CONFIDENCE if among == _ALL else 0  # With one code page there is no rival.
    if found["encoding"] is None or found["confidence"] < least:
        raise UsageError(f"The encoding of {name} cannot be told from its bytes.", fix=fix)
    return codecs.lookup(found["encoding"]).name


def decode(
    content: bytes, name: str, fix: str = SAVE_AS_UTF_8, *, among: Sequence[str] = _ALL
) -> str:
    encoding = encoding_of(content, name, fix, among=among)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}, is not {encoding.upper()}.", fix=fix) from error

"""Turns the bytes of a user's file into text. Every reader of such files comes here."""

import codecs

from kfp_trainjob.contract.errors import UsageError

# Of a larger file, this much of its start decides.
SAMPLE_BYTES = 64 * 1024 * 1024
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1250", "cp1251", "cp1254"]
_ENCODINGS += ["cp932", "gb18030"]
# Small tables that were read rightly had at least this, and misread ones 0.021 at most.
_LEAST_CONFIDENCE = 0.025
SAVE_AS_UTF_8 = "Save it as UTF-8."


def encoding_of(content: bytes, name: str, fix: str = SAVE_AS_UTF_8) -> str:
    """Return the encoding of a file, from all of its bytes or from its first `SAMPLE_BYTES`."""
    import chardet  # A pod's main process has only the standard library, and reads no such file.

    found = chardet.detect(content, max_bytes=max(len(content), 1), include_encodings=_ENCODINGS)
    if found["encoding"] is None or found["confidence"] < _LEAST_CONFIDENCE:
        raise UsageError(f"The encoding of {name} cannot be told from its bytes.", fix=fix)
    # What follows the sample of an ASCII file may well be UTF-8.
    encoding = codecs.lookup(found["encoding"]).name
    return "utf-8" if encoding == "ascii" else encoding


def decode(content: bytes, name: str, fix: str = SAVE_AS_UTF_8) -> str:
    encoding = encoding_of(content, name, fix)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not {encoding} at byte {error.start:,}.", fix=fix) from error

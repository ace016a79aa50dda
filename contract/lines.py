"""Turns another program's bytes into lines that are safe to log."""

import codecs
import os
import re
import time
from collections.abc import Iterable, Iterator

MAX_LINE_CHARS = 16 * 1024
_REDRAW_SECONDS = 2.0
_ENDING = re.compile(r"(\r*\n|\r+(?=[^\r\n]))")


def chunks(descriptor: int) -> Iterator[bytes]:
    return iter(lambda: os.read(descriptor, 65536), b"")


def split(stream: Iterable[bytes]) -> Iterator[str]:
    """Survives bad UTF-8 and endless lines, and thins out a progress bar's redraws."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pending, redrawn = "", float("-inf")
    for chunk in stream:
        *parts, pending = _ENDING.split(pending + decoder.decode(chunk))
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            if ending.endswith("\n"):
                yield text
            elif text and time.monotonic() - redrawn >= _REDRAW_SECONDS:
                redrawn = time.monotonic()
                yield text
        while len(pending) > MAX_LINE_CHARS:
            yield pending[:MAX_LINE_CHARS]
            pending = pending[MAX_LINE_CHARS:]
    if rest := (pending + decoder.decode(b"", final=True)).rstrip("\r"):
        yield rest

"""Turns another program's bytes into lines that are safe to log."""

import codecs
import itertools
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
    return itertools.chain.from_iterable(batches(stream))


def batches(stream: Iterable[bytes]) -> Iterator[list[str]]:
    """Yield each chunk's lines. Repair bad UTF-8, cut endless lines, and thin out redraws."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pending, redrawn = "", float("-inf")
    for chunk in stream:
        pending += decoder.decode(chunk)
        if "\r" not in pending:  # Many times faster, and the usual case in a flood.
            *found, pending = pending.split("\n")
        else:
            # Trailing carriage returns collapse to one, or the pattern would try each of them.
            settled = pending.rstrip("\r")
            *parts, rest = _ENDING.split(settled)
            pending = rest if settled == pending else f"{rest}\r"
            found = []
            for text, ending in zip(parts[::2], parts[1::2], strict=True):
                if ending.endswith("\n"):
                    found.append(text)
                elif text and time.monotonic() - redrawn >= _REDRAW_SECONDS:
                    redrawn = time.monotonic()
                    found.append(text)
        if len(pending) > MAX_LINE_CHARS:
            starts = range(0, len(pending), MAX_LINE_CHARS)
            *full, pending = (pending[start : start + MAX_LINE_CHARS] for start in starts)
            found += full
        yield found
    if rest := (pending + decoder.decode(b"", final=True)).rstrip("\r"):
        yield [rest]

"""Log lines, and how they write counts, sizes and times."""

import contextlib
import sys
import threading

from kfp_trainjob.contract.secrets import secret_names

_LOCK = threading.RLock()


def say(text: str) -> None:
    """Never raises: a terminated step writes to a dead pipe, and still has a job to stop."""
    with _LOCK, contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def looks_secret(name: str) -> bool:
    return secret_names.secrecy(name) is not secret_names.Secrecy.NONE


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def duration(seconds: float) -> str:
    """In its two largest units, such as "1 h 30 min"."""
    parts: list[str] = []
    rest = round(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(filter(None, parts[:2])) or "0 s"

"""Reads the documented text lines, with which a script reports without importing this package."""

import re

from kfp_trainjob.contract.events import MAX_NAME_CHARS, Metrics, Progress

# A comma is part of a number only where it separates thousands.
_NUMBER = (
    r"(?ai:[-+]?(?:(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,12}|\d{1,400})(?:\.\d{0,400})?|\.\d{1,400})"
    r"(?:e[-+]?\d{1,4})?|nan|inf(?:inity)?))"
)
_PROGRESS = re.compile(
    r"\bepoch (\d{1,9})/(\d{1,9})  step (\d{1,15})/(\d{1,15})  "
    rf"loss ({_NUMBER})  ({_NUMBER}) examples/s  ({_NUMBER}) s left"
)
_METRICS = re.compile(r"(Metrics|Validation) at step (\d{1,15}): (.*)")
_SEPARATOR = re.compile(r",(?!\d)")
_BEST = " (best)"


def parse(line: str) -> Progress | Metrics | None:
    """Parse a progress line, or a line such as `Metrics at step 5: gap 0.1, rate 2e-4`."""
    if " step " not in line:  # This is many times faster, and the usual case in a flood.
        return None
    if match := _PROGRESS.search(line):
        epoch, epochs, step, steps = map(int, match.groups()[:4])
        loss, rate, left = map(_number, match.groups()[4:])
        return Progress(epoch, epochs, step, steps, loss, rate, left)
    if (match := _METRICS.match(line)) and (metrics := _pairs(match[3].removesuffix(_BEST))):
        return Metrics(int(match[2]), metrics, match[1] == "Validation", line.endswith(_BEST))
    return None


def _pairs(text: str) -> dict[str, float]:
    """A name runs up to the first number that ends an item, so a name may contain commas."""
    found, pieces = {}, []
    for piece in _SEPARATOR.split(text):
        pieces.append(piece)
        words = piece.rsplit(None, 1)
        if len(words) == 2 and re.fullmatch(_NUMBER, words[1]):
            name = ",".join([*pieces[:-1], words[0]]).strip()
            found[name[:MAX_NAME_CHARS]] = _number(words[1])
            pieces.clear()
    return found


def _number(text: str) -> float:
    return float(text.replace(",", ""))

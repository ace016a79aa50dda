"""Parses durations and the intervals between saves."""

import datetime
import re
from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s) *")


def read(text: str) -> float | None:
    """Return the seconds in a text such as "1h30m", or None if it is not a duration."""
    text = text.strip().lower()
    if not text or _SPAN.sub("", text):
        return None
    return sum(float(size) * _UNITS[unit[0]] for size, unit in _SPAN.findall(text))


@dataclass(frozen=True)
class Interval:
    """The steps or the time between saves. If both are 0, there are no periodic saves."""

    steps: int = 0
    seconds: float = 0

    @classmethod
    def read(cls, value: object, name: str) -> "Interval":
        if isinstance(value, datetime.timedelta) and value >= datetime.timedelta():
            return cls(seconds=value.total_seconds())
        if isinstance(value, str) and (seconds := read(value)) is not None:
            return cls(seconds=seconds)
        if type(value) in (int, float, str) and (
            whole := re.fullmatch(r"(?i)\s*(\d{1,15})(\.0)? *(steps?)?\s*", str(value))
        ):
            return cls(steps=int(whole[1]))
        raise UsageError(
            f"{name} is {value!r}.",
            fix='Give a number of steps, or a time such as "10m". 0 turns periodic saves off.',
        )

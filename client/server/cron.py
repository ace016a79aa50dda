"""When a schedule fires. KFP reads a cron line seconds first, so five fields must be converted."""

import calendar
import datetime
import itertools
import re
import zoneinfo
from dataclasses import dataclass
from typing import Any

from cronsim import CronSim, CronSimError

from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util import durations
from kfp_trainjob.contract.util.formatting import duration

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = 'Give minute, hour, day of month, month and day of week, in quotes: "0 2 * * *".'
_NAMES = (
    "sunday monday tuesday wednesday thursday friday saturday january february march april june "
    "july august september october november december"
)
_RANGES = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat",
}
_LEAST_SECONDS, _MOST_SECONDS = 60, 366 * 86400
_SOME_DAY = datetime.datetime(2000, 1, 1)


@dataclass(frozen=True)
class Trigger:
    cron: str = ""  # In KFP's six fields.
    seconds: int = 0

    def __str__(self) -> str:
        """Return the form that `--cron` takes, where there is one."""
        is_ours = self.cron.startswith("0 ") and len(self.cron.split()) == 6
        return (self.cron[2:] if is_ours else self.cron) or f"every {duration(self.seconds)}"

    def next_times(self, now: datetime.datetime, count: int) -> list[datetime.datetime]:
        """Return times in the zone of `now`. As in KFP, a time that the clocks skip is left out."""
        if self.cron:
            return list(itertools.islice(CronSim(self.cron, now), count))
        start = now.astimezone(datetime.timezone.utc).replace(microsecond=0)
        step = datetime.timedelta(seconds=self.seconds)
        return [(start + step * n).astimezone(now.tzinfo) for n in range(1, count + 1)]


def choose(line: str | None, interval: str | None) -> Trigger:
    if line is not None and interval is None:
        return convert(line)
    if interval is not None and line is None:
        return every(interval)
    what = "no times" if line is None else "both a cron line and an interval"
    fix = 'Give cron (--cron), such as "0 2 * * *", or every (--every), such as 6h.'
    raise UsageError(f"The schedule has {what}.", fix=fix)


def zone(name: str) -> datetime.tzinfo:
    try:
        return datetime.timezone.utc if name.upper() == "UTC" else zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise UsageError(
            f"There is no time zone {name!r}.",
            fix="Give the server's CRON_SCHEDULE_TIMEZONE, such as Europe/Berlin.",
        ) from error


def every(text: str) -> Trigger:
    seconds = durations.read(text)
    if seconds is None or not _LEAST_SECONDS <= seconds <= _MOST_SECONDS:
        raise UsageError(
            f"every (--every) is {text!r}.",
            fix="Give a time with its unit, from 1m to 366d, such as 6h.",
        )
    return Trigger(seconds=round(seconds))


def convert(line: str) -> Trigger:
    fields = _fields(line)
    try:
        # Alone, or the library would refuse a day that never comes as a bad one.
        days = CronSim(f"* * {fields[2]} * *", _SOME_DAY).days
        read = CronSim(" ".join([*fields[:2], "*", *fields[3:]]), _SOME_DAY)
    except (CronSimError, ValueError) as error:
        field = str(error).removeprefix("Bad ")
        allowed = _RANGES.get(field)
        fix = f"It takes {allowed}, with ranges from low to high." if allowed else _FORM
        raise UsageError(f"The cron line {line!r} has a bad {field}.", fix=fix) from error
    weekdays: set[Any] = read.weekdays
    if min(days) < 0 or any(isinstance(day, tuple) for day in weekdays):
        raise UsageError(
            f"The cron line {line!r} uses L or #, which KFP lacks.", fix="Name the days by number."
        )
    _check_days(line, fields[2], fields[4])
    longest = max(calendar.monthrange(_SOME_DAY.year, month)[1] for month in read.months)
    if min(days) > longest and fields[4] == "*":
        raise UsageError(
            f"The cron line {line!r} never fires: its months have no day {min(days)}.",
            fix="Correct the day or the month.",
        )
    # KFP has no Sunday as 7. A day field that is not a star must not become one: see below.
    sets = [read.minutes, read.hours, days, read.months, {day % 7 for day in weekdays}]
    written = [
        field if re.fullmatch(r"\*(/\d{1,2})?", field) and index < 4 else _runs(values)
        for index, (field, values) in enumerate(zip(fields, sets, strict=True))
    ]
    return Trigger(" ".join(["0", *written[:4], "*" if fields[4] == "*" else written[4]]))


def _fields(line: str) -> list[str]:
    text = line.strip().lower()
    if text.startswith(("cron_tz=", "tz=")):
        raise UsageError(
            "A cron line cannot name a time zone: KFP has one for all schedules.",
            fix="Give the times in the server's zone, which is UTC unless it was changed.",
        )
    if text.startswith("@"):
        if text not in _SHORTHANDS:
            is_interval = text.startswith("@every")
            fix = "Give every (--every) instead." if is_interval else choices(text, _SHORTHANDS)
            raise UsageError(f"There is no cron shorthand {line!r}.", fix=fix)
        text = _SHORTHANDS[text]
    text = re.sub("|".join(_NAMES.split()), lambda name: name[0][:3], text)
    fields = re.sub(r" *, *", ",", text).split()
    if len(fields) != 5 or len(text) > 1000:
        hint = " Leave out the seconds, which are added for KFP." if len(fields) == 6 else ""
        raise UsageError(f"The cron line {line[:80]!r} does not have 5 fields.", fix=_FORM + hint)
    for field, size, unit in zip(fields, (60, 24), "mh", strict=False):
        if (step := re.fullmatch(r"\*/(\d{1,4})", field)) and int(step[1]) > size:
            raise UsageError(
                f"In a cron line, {field} fires every {size}{unit}.",
                fix=f'Use every="{step[1]}{unit}" (--every {step[1]}{unit}).',
            )
    fields[4] = re.sub(r"\b(?!0+-|sun)(\w+)-sun\b", r"\1-7", fields[4])
    return ["*" if field in ("*/1", "?") else field for field in fields]


def _check_days(line: str, of_month: str, of_week: str) -> None:
    """Cron fires when either day matches, or both if one is a star. What counts as one varies."""
    if "*" not in (of_month, of_week) and "*" in of_month + of_week:
        raise UsageError(
            f"The cron line {line!r} limits both kinds of day, one of them with a star. Some "
            "crons then fire when either matches, and some when both do.",
            fix="Write that one as a range, such as 1-31/2, for either. Or limit only one.",
        )
    if re.search(r"(^|,)\w+/", of_week):
        raise UsageError(
            f"In the cron line {line!r}, crons differ on whether the step reaches Sunday.",
            fix="Give the day of week a range, such as 1-5/2.",
        )


def _runs(values: set[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0])
    runs = [[value for _, value in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

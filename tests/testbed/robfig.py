"""How KFP reads a cron line: the rules of robfig/cron 1.2.0, with the seconds first."""

_BOUNDS = [(0, 59), (0, 59), (0, 23), (1, 31), (1, 12), (0, 6)]
_MONTHS, _DAYS = "jan feb mar apr may jun jul aug sep oct nov dec", "sun mon tue wed thu fri sat"
_NAMES = {
    4: {name: number for number, name in enumerate(_MONTHS.split(), 1)},
    5: {name: number for number, name in enumerate(_DAYS.split())},
}


class Schedule:
    def __init__(self, line):
        fields = line.lower().split()
        if len(fields) not in (5, 6):
            raise ValueError(f"Expected 5 to 6 fields, found {len(fields)}")
        fields = [*fields, "*"][:6]  # So five fields are shifted.
        self._sets = [_values(field, index) for index, field in enumerate(fields)]
        starred = [any(item[0] in "*?" for item in field.split(",")) for field in fields]
        self._needs_both = starred[3] or starred[5]

    def times_of_day(self):
        seconds, minutes, hours = self._sets[:3]
        return {
            (hour, minute, second) for hour in hours for minute in minutes for second in seconds
        }

    def fires_on(self, day):
        matches = day.day in self._sets[3], day.isoweekday() % 7 in self._sets[5]
        return day.month in self._sets[4] and (all if self._needs_both else any)(matches)


def _values(field, index):
    (least, most), found = _BOUNDS[index], set()
    for item in field.split(","):
        span, stepped, step = item.partition("/")
        ends = [least, most] if span in "*?" else span.split("-")
        ends = [int(_NAMES.get(index, {}).get(end, end)) for end in ends]
        low, high = ends if len(ends) > 1 else (ends[0], most if stepped else ends[0])
        if not least <= low <= high <= most or int(step or 1) < 1:
            raise ValueError(f"Out of range: {item}")
        found.update(range(low, high + 1, int(step or 1)))
    return found

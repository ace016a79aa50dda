import datetime
import random
import zoneinfo

import pytest
from croniter import croniter

from kfp_trainjob.client.server import cron
from kfp_trainjob.contract.errors import UsageError
from messages import refused
from testbed import robfig

DAYS = [datetime.date(2027, 3, 1) + datetime.timedelta(days) for days in range(400)]
NAMES = {3: "jan feb mar apr may jun jul aug sep oct nov dec", 4: "sun mon tue wed thu fri sat sun"}
BOUNDS = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)]


def random_field(rng, index):
    """Its text, and the values that crontab(5) gives it."""
    least, most = BOUNDS[index]

    def spelt(value):
        is_named = index in NAMES and rng.random() < 0.4
        name = NAMES[index].split()[value - least] if is_named else ""
        return rng.choice([name, name.upper(), name.title()]) or rng.choice(["{}", "{:02}"]).format(
            value
        )

    def item():
        low, high = sorted(rng.sample(range(least, most + 1), 2))
        step, form = rng.randint(2, most), rng.random()
        if form < 0.4:
            return spelt(high), {high}
        if form < 0.55:
            return f"*/{step}", set(range(least, most + 1, step))
        ends = f"{spelt(low)}-{high if high == 7 and low == 0 else spelt(high)}"
        step = step if form < 0.75 else 1
        return ends + f"/{step}" * (step > 1), set(range(low, high + 1, step))

    if rng.random() < 0.4:
        return "*", set(range(least, most + 1))
    texts, values = zip(*(item() for _ in range(rng.choice([1, 1, 2, 3]))), strict=True)
    return ",".join(texts), set().union(*values)


def test_a_converted_line_fires_under_kfps_rules_when_cron_does_or_is_refused():
    rng, refusals = random.Random(5), 0
    for _ in range(1500):
        texts, values = zip(*(random_field(rng, index) for index in range(5)), strict=True)
        minutes, hours, days, months, weekdays = values
        rule = all if "*" in (texts[2][0], texts[4][0]) else any
        expected = [
            day
            for day in DAYS
            if day.month in months
            and rule([day.day in days, day.isoweekday() % 7 in {d % 7 for d in weekdays}])
        ]
        try:
            trigger = cron.convert(" ".join(texts))
        except UsageError:
            assert not expected or ("*" in texts[2] + texts[4] and "*" not in texts[2::2]), texts
            refusals += 1
            continue
        read = robfig.Schedule(trigger.cron)
        assert list(filter(read.fires_on, DAYS)) == expected, (texts, trigger)
        assert read.times_of_day() == {(h, m, 0) for h in hours for m in minutes}, (texts, trigger)
        (shown,) = trigger.next_times(datetime.datetime(2027, 2, 28, 23, 59, 30), 1)
        assert shown == datetime.datetime.combine(
            expected[0], datetime.time(min(hours), min(minutes))
        )
    assert 0 < refusals < 300


@pytest.mark.parametrize(
    ("line", "converted"),
    [
        ("0 2 * * *", "0 0 2 * * *"),
        ("10 10 * * *", "0 10 10 * * *"),
        (" @Daily\r\n", "0 0 0 * * *"),
        ("@weekly", "0 0 0 * * 0"),
        ("*/15 9-17 * * MON-FRI", "0 */15 9-17 * * 1-5"),
        ("0 0 * * 7", "0 0 0 * * 0"),
        ("0\t0 * * fri-sun", "0 0 0 * * 0,5-6"),
        ("30 4 1,15 * 5", "0 30 4 1,15 * 5"),
        ("0 0 29 feb *", "0 0 0 29 2 *"),
        ("0 0 1-31 * 1", "0 0 0 1-31 * 1"),
    ],
)
def test_usual_lines_agree_with_another_cron(line, converted):
    trigger, start = cron.convert(line), datetime.datetime(2026, 12, 25, 11, 3)
    assert trigger.cron == converted
    other = croniter(line.strip().lower().replace("-sun", "-7"), start)
    assert trigger.next_times(start, 20) == [other.get_next(datetime.datetime) for _ in range(20)]


def test_names_in_full_and_spaces_after_commas_are_read():
    assert cron.convert("0 6 * January, March Monday-Friday").cron == "0 0 6 * 1,3 1-5"


@pytest.mark.parametrize(
    ("line", "facts"),
    [
        ("0 0 30 2 *", ["day 30"]),
        ("0 0 31 apr,jun *", ["day 31"]),
        ("0 0 2 * * *", [5, "seconds"]),
        ("", [5, "0 2 * * *"]),
        ("0 24 * * *", ["hour", "0-23"]),
        ("0 22-2 * * *", ["hour", "0-23"]),
        ("*/0 * * * *", ["minute", "0-59"]),
        ("0 0 L * *", ["#", "KFP"]),
        ("0 0 * * 5#2", ["L", "KFP"]),
        ("0 0 */2 * 1", ["1-31/2"]),
        ("0 0 * * 1/2", ["Sunday", "1-5/2"]),
        ("*/90 * * * *", ["--every 90m"]),
        ("CRON_TZ=UTC 0 2 * * *", ["KFP", "UTC"]),
        ("@reboot", ["@reboot", "@daily"]),
        ("@every 1h", ["--every"]),
    ],
)
def test_a_line_that_would_not_mean_the_same_is_refused(line, facts):
    with refused(UsageError, *facts):
        cron.convert(line)


def test_the_next_times_follow_kfp_across_a_change_of_the_clocks():
    zone, trigger = zoneinfo.ZoneInfo("Europe/Berlin"), cron.convert("30 2 * * *")
    spring = trigger.next_times(datetime.datetime(2027, 3, 27, tzinfo=zone), 2)
    autumn = trigger.next_times(datetime.datetime(2027, 10, 31, tzinfo=zone), 2)
    assert [time.day for time in spring] == [27, 29]
    assert [f"{time:%d %H:%M %Z}" for time in autumn] == ["31 02:30 CEST", "31 02:30 CET"]


@pytest.mark.parametrize("text", ["6", "0h", "30s", "soon", "-1h", "9999d"])
def test_an_interval_needs_a_unit_and_a_sane_size(text):
    with refused(UsageError, "--every", text, "6h"):
        cron.every(text)

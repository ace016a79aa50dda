import datetime
import json
import signal
import threading

import pytest

from helpers import COMMAND
from kfp_trainjob.client.server import schedules
from messages import assert_error, assert_line
from testbed import web


@pytest.fixture
def schedule(api, call, monkeypatch):
    monkeypatch.setattr(schedules, "_PAUSES", [0])

    def schedule(*words, status=0):
        printed = call("schedule", *words, "--host", api.url, "--json", status=status)
        return printed.err if status else json.loads(printed.out)

    return schedule


def crons(found):
    return [each["trigger"]["cron_schedule"]["cron"] for each in found]


def test_a_dry_run_needs_no_server_and_shows_the_line_and_the_times(edit, call):
    words = ["schedule", "pipe.py", "--cron", "0 2 * * *", "--dry-run"]
    shown = json.loads(call(*words, "--json", "--timezone", "Asia/Tokyo").out)
    times = list(map(datetime.datetime.fromisoformat, shown["next"]))
    assert (shown["cron"], shown["timezone"]) == ("0 0 2 * * *", "Asia/Tokyo")
    assert {f"{time:%H:%M:%S%z}" for time in times} == {"02:00:00+0900"}
    assert times[4] - times[0] == datetime.timedelta(days=4)
    assert call(*words).out.count("02:00 UTC") == 5


def test_the_defaults_and_that_the_same_command_changes_nothing(api, schedule):
    made = schedule("pipe.py", "--cron", "0 2 * * *", "-p", "nodes=2")
    (stored,) = api.schedules.values()
    assert (stored["no_catchup"], stored["max_concurrency"], stored["status"]) == (
        True,
        "1",
        "ENABLED",
    )
    assert stored["pipeline_version_reference"]["pipeline_version_id"] in api.versions
    assert crons([stored]) == ["0 0 2 * * *"]

    again = schedule("pipe.py", "--cron", "00 02 * * *", "-p", "nodes=2")
    assert (made["action"], again["action"], again["id"]) == ("created", "unchanged", made["id"])


def test_a_parameter_that_is_left_out_is_not_dropped_in_silence(api, schedule, call):
    schedule("pipe.py", "--cron", "0 2 * * *", "-p", "nodes=2")
    said = call("schedule", "pipe.py", "--cron", "0 3 * * *", "--host", api.url).err
    assert_line(said, "0 2 * * *", "0 3 * * *")
    assert_line(said, "nodes", 2, "default")


def test_every_kind_of_change_replaces_it_with_never_two_active(api, schedule, edit):
    words = ["pipe.py", "--every", "6h"]
    seen = {schedule(*words)["id"]}
    assert api.active()[0]["trigger"] == {"periodic_schedule": {"interval_second": "21600"}}
    for more in ([], ["-p", "nodes=3"], ["--catch-up"], ["--latest"], ["--max-concurrency=2"]):
        edit("changed")
        words += more
        first, second = schedule(*words), schedule(*words)
        assert (first["action"], second["action"]) == ("replaced", "unchanged")
        seen.add(first["id"])
        assert list(api.schedules) == [first["id"]]
    assert (len(seen), max(api.active_counts), len(api.active())) == (6, 1, 1)


@pytest.mark.parametrize("operation", ["Create", "Disable", "Enable"])
@pytest.mark.parametrize("fault", [500, 403, web.HANG_UP, web.LOSE_REPLY])
def test_a_failure_half_way_leaves_the_old_one_active(operation, fault, api, schedule):
    schedule("pipe.py", "--cron", "0 2 * * *")
    api.faults[f"{operation}RecurringRun"] = [fault] * (
        1 if fault == 403 or operation == "Create" else 2
    )
    schedule("pipe.py", "--cron", "0 3 * * *", status=1)
    assert crons(api.active()) == ["0 0 2 * * *"]

    schedule("pipe.py", "--cron", "0 3 * * *")
    assert crons(api.schedules.values()) == crons(api.active()) == ["0 0 3 * * *"]
    assert max(api.active_counts) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_swap_that_is_stopped_is_undone_or_finished_by_the_next(number, api, schedule, start):
    schedule("pipe.py", "--cron", "0 2 * * *")
    api.faults["EnableRecurringRun"] = [lambda: running.kill(number) or web.HANG_UP]
    running = start(COMMAND, "schedule", "pipe.py", "--cron", "0 3 * * *", "--host", api.url)
    running.finish(143 if number == signal.SIGTERM else -number)
    assert crons(api.active()) == ["0 0 2 * * *"] * (number == signal.SIGTERM)
    assert schedule("pipe.py", "--cron", "0 3 * * *")["active"] is True
    assert crons(api.schedules.values()) == ["0 0 3 * * *"]


def test_two_commands_at_once_leave_one_schedule(api, start):
    both = threading.Barrier(2, timeout=60)
    api.faults["CreateRecurringRun"] = [lambda: [both.wait(), None][1]] * 2
    words = [COMMAND, "schedule", "pipe.py", "--every", "1h", "--host", api.url]
    for running in [start(*words), start(*words)]:
        running.finish(0)
    assert len(api.schedules) == len(api.active()) == 1


def test_a_run_under_way_survives_a_change_and_a_delete(api, schedule):
    old = schedule("pipe.py", "--cron", "0 2 * * *")["id"]
    run = api.runs["r"] = {"display_name": "r", "recurring_run_id": old, "state": "RUNNING"}
    schedule("pipe.py", "--cron", "0 3 * * *")
    assert crons(api.active()) == ["0 0 3 * * *"]
    assert_error(schedule("delete", "nightly", status=1), "nightly", "paused")
    assert (run["state"], api.active()) == ("RUNNING", [])

    run["state"] = "SUCCEEDED"
    schedule("delete", "nightly")
    assert api.schedules == {}


def test_list_pause_resume_and_delete_across_pages(api, schedule):
    api.page_size = 2
    for name in "abcde":
        schedule("pipe.py", "--cron", "@daily", "--name", name)
    schedule("pause", "e")
    assert [(row["name"], row["state"]) for row in schedule("list")][3:] == [
        ("d", "active"),
        ("e", "paused"),
    ]

    changed = schedule("pipe.py", "--cron", "@hourly", "--name", "e")
    assert (changed["action"], changed["active"], changed["next"]) == ("replaced", False, [])
    schedule("resume", "e")
    schedule("delete", "a")
    assert crons(api.active()) == ["0 0 0 * * *"] * 3 + ["0 0 * * * *"]
    assert_error(schedule("pause", "a", status=2), "'a'", *"bcde")


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        (["pipe.py"], ["--cron", "--every"]),
        (["pipe.py", "--cron", "0 0 30 2 *"], ["0 0 30 2 *", "day 30"]),
        (["pipe.py", "--every", "1h", "--max-concurrency", "11"], ["--max-concurrency", 11, 10]),
        (["pipe.py", "--every", "1h", "--timezone", "Mars"], ["Mars", "CRON_SCHEDULE_TIMEZONE"]),
        (["stop", "nightly"], ["stop", "pause", "resume", "delete"]),
        (["pause"], ["pause", "schedule list"]),
    ],
)
def test_bad_usage_sends_nothing(words, facts, api, schedule):
    assert_error(schedule(*words, status=2), *facts)
    assert api.calls == []

"""`kfp-trainjob schedule`."""

import argparse
import datetime
import json
import shlex
import zoneinfo
from typing import Any

from kfp_trainjob.client import parameters
from kfp_trainjob.client.cli import common, tables
from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.server import cron, schedules, uploads
from kfp_trainjob.client.server.connection import Server
from kfp_trainjob.client.server.schedules import Schedules, ScheduleSpec
from kfp_trainjob.components import _steps
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.util.log import logger

_ACTIONS = ("list", "pause", "resume", "delete")
_SHOWN_TIMES = 5


def main(options: argparse.Namespace) -> None:
    if options.pipeline not in _ACTIONS:
        if options.target:
            raise UsageError(
                f"There is no action {options.pipeline!r}.",
                fix=f"{choices(options.pipeline, _ACTIONS)} A cron line needs quotes.",
            )
        _set(options)
        return
    action, name = options.pipeline, options.target or options.name
    if options.cron or options.every or options.param or options.dry_run:
        raise UsageError(
            f"schedule {action} takes no --cron, --every, -p or --dry-run.", fix="Leave them out."
        )
    if not name and action != "list":
        raise UsageError(f"schedule {action} needs a name.", fix="`schedule list` shows them.")
    known = Schedules(Server(options, common.site(options).namespace))
    if action == "list":
        _list(known.all(name), options)
        return
    _control(known, action, name)
    state = {"pause": "paused", "resume": "active", "delete": "deleted"}[action]
    print(json.dumps({"name": name, "state": state}) if options.json else f"{name} is {state}.")


def _set(options: argparse.Namespace) -> None:
    if options.cron is None and options.every is None:
        raise UsageError("The schedule has no times.", fix='Add --cron "0 2 * * *" or --every 6h.')
    trigger = cron.every(options.every) if options.cron is None else cron.convert(options.cron)
    times = trigger.next_times(datetime.datetime.now(_zone(options.timezone)), _SHOWN_TIMES)
    if not 1 <= options.max_concurrency <= 10:
        raise UsageError(f"--max-concurrency is {options.max_concurrency}.", fix="Give 1 to 10.")
    package = CompiledPipeline.load(options.pipeline, options.site, options.pipeline_name)
    values = parameters.for_server(package.pipeline, options.param)
    name = (options.name or package.name).strip()
    shown: dict[str, Any] = {
        "name": name,
        "action": "dry run",
        "pipeline": package.name,
        "version": "latest" if options.latest else package.version,
        "parameters": values,
        "cron": trigger.cron or None,
        "interval_seconds": trigger.seconds or None,
        "catch_up": options.catch_up,
        "max_concurrency": options.max_concurrency,
        "timezone": options.timezone,
    }
    if not options.dry_run:
        server = Server(options, options.namespace or package.site.namespace)
        done = uploads.upload(server, package, as_latest=options.latest)
        plan = ScheduleSpec(
            trigger,
            done.pipeline_id,
            None if options.latest else done.version_id,
            server.experiment(options.experiment or package.name),
            values,
            options.catch_up,
            options.max_concurrency,
            options.service_account or "",
        )
        _steps.stop_on_signals()  # So that a swap that is cut short is undone.
        given = options.cron or f"every {options.every}"
        made, shown["action"] = Schedules(server).apply(name, plan, f"Runs at {given}.")
        shown |= {"id": made.recurring_run_id, "active": schedules.is_active(made)}
        shown["url"] = server.link(f"recurringrun/details/{made.recurring_run_id}")
        if not shown["active"]:
            times = []
            named = f"--name={name}" if name.startswith("-") else name
            command = shlex.join(["kfp-trainjob", "schedule", "resume", named])
            logger.info(f"note: It is paused, as it was. To start it: {command}")
        elif trigger.seconds and shown["action"] == "unchanged":
            times = []  # They count from its last run.
    if options.json:
        print(json.dumps(shown | {"next": [time.isoformat() for time in times]}))
        return
    shown["cron"] = trigger.cron and f"{trigger.cron}  (KFP puts the seconds first)"
    shown["timezone"] += "  (assumed: the server's own decides)"
    for key, value in shown.items():
        if value is not None and value not in ("", {}):
            text = value if isinstance(value, str) else json.dumps(value)
            print(f"{key.replace('_', ' '):<18}{text}")
    for index, time in enumerate(times):
        print(f"{'' if index else 'next':<18}{time:%a %Y-%m-%d %H:%M %Z}")


def _zone(name: str) -> datetime.tzinfo:
    try:
        return datetime.timezone.utc if name.upper() == "UTC" else zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise UsageError(
            f"There is no time zone {name!r}.",
            fix="Give the server's CRON_SCHEDULE_TIMEZONE, such as Europe/Berlin.",
        ) from error


def _list(found: list[Any], options: argparse.Namespace) -> None:
    rows = []
    for each in found:
        plan = schedules.spec_of(each)
        rows.append(
            {
                "name": each.display_name,
                "state": "active" if schedules.is_active(each) else "paused",
                "when": str(plan.trigger),
                "version": "pinned" if plan.version_id or not plan.pipeline_id else "latest",
                "parameters": params.restore_ints(plan.parameters),
                "id": each.recurring_run_id,
            }
        )
    if rows or options.json:
        columns = ["name", "state", "when", "version", "parameters", "id"]
        tables.show(rows, columns, as_json=options.json)
    else:
        logger.info("There are no schedules.")


def _control(known: Schedules, action: str, name: str) -> None:
    if action == "resume":
        known.set_active(known.current(known.named(name)), True)
        return
    known.pause(name)
    if action == "delete" and not all(list(map(known.remove, known.all(name)))):
        raise Error(
            f"{name} is paused, and not deleted: that would end its run, which is under way.",
            fix="Delete it when the run has ended, or terminate the run first.",
        )

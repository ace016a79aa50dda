"""`kfp-trainjob schedule`."""

import argparse
import json
import shlex

from kfp_trainjob.client.cli import common, tables
from kfp_trainjob.client.results import Schedule, as_text
from kfp_trainjob.client.server import schedules
from kfp_trainjob.client.server.auth import Login
from kfp_trainjob.client.server.connection import Server
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.log import logger

_ACTIONS = ("list", "pause", "resume", "delete")


def main(options: argparse.Namespace) -> None:
    if options.pipeline not in _ACTIONS:
        if options.target:
            raise UsageError(
                f"There is no action {options.pipeline!r}.",
                fix=f"{choices(options.pipeline, _ACTIONS)} A cron line needs quotes.",
            )
        _show(_set(options), options)
        return
    action, name = options.pipeline, options.target or options.name
    if options.cron or options.every or options.param or options.dry_run:
        raise UsageError(
            f"schedule {action} takes no --cron, --every, -p or --dry-run.", fix="Leave them out."
        )
    if not name and action != "list":
        raise UsageError(f"schedule {action} needs a name.", fix="`schedule list` shows them.")
    login = Login(options.host, options.token_file or "", options.ca_file or "")
    known = schedules.Schedules(Server(login, common.target(options).effective_site().namespace))
    if action != "list":
        {"pause": known.pause, "resume": known.resume, "delete": known.delete}[action](name)
        state = {"pause": "paused", "resume": "active", "delete": "deleted"}[action]
        print(json.dumps({"name": name, "state": state}) if options.json else f"{name} is {state}.")
    elif (rows := list(map(schedules.summary, known.all(name)))) or options.json:
        columns = ["name", "state", "when", "version", "parameters", "id"]
        tables.show(rows, columns, as_json=options.json)
    else:
        logger.info("There are no schedules.")


def _set(options: argparse.Namespace) -> Schedule:
    with common.stopping_on_signals(), common.only_results_on_stdout():
        return common.client(options).schedule(
            options.pipeline,
            common.parameters(options),
            cron=options.cron,
            every=options.every,
            name=options.name,
            catch_up=options.catch_up,
            latest=options.latest,
            max_concurrency=options.max_concurrency,
            timezone=options.timezone,
            dry_run=options.dry_run,
            pipeline_name=options.pipeline_name,
            experiment=options.experiment,
            service_account=options.service_account,
        )


def _show(schedule: Schedule, options: argparse.Namespace) -> None:
    if schedule.active is False:
        named = f"--name={schedule.name}" if schedule.name.startswith("-") else schedule.name
        command = shlex.join(["kfp-trainjob", "schedule", "resume", named])
        logger.info(f"note: The schedule stays paused. To start it: {command}")
    left_out = ("next",) if schedule.id else ("next", "id", "active", "url")
    shown = {key: value for key, value in vars(schedule).items() if key not in left_out}
    if options.json:
        print(json.dumps(shown | {"next": [time.isoformat() for time in schedule.next]}))
        return
    shown["cron"] = schedule.cron and f"{schedule.cron}  (KFP puts the seconds first)"
    shown["timezone"] += "  (assumed: the server's own decides)"
    for key, value in shown.items():
        if value is not None and value not in ("", {}):
            print(f"{key.replace('_', ' '):<18}{as_text(value)}")
    for index, time in enumerate(schedule.next):
        print(f"{'' if index else 'next':<18}{time:%a %Y-%m-%d %H:%M %Z}")

"""`kfp-trainjob jobs`."""

import argparse
import json
from pathlib import Path

from kfp_trainjob.client.cli import common, tables
from kfp_trainjob.client.cluster import jobs, manifest_check, render_jobs
from kfp_trainjob.client.target import kubernetes_api
from kfp_trainjob.contract import events
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.formatting import count, duration
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher.finding import Level
from kfp_trainjob.launcher.kube import yaml_output
from kfp_trainjob.launcher.kube.client import Api


def main(options: argparse.Namespace) -> None:
    if options.action == "render":
        _render(options)
    elif options.action == "check":
        _check(options)
    else:
        _ACTIONS[options.action](kubernetes_api(common.target(options).effective_site()), options)


def _render(options: argparse.Namespace) -> None:
    given, target = common.parameters(options), common.target(options)
    with common.only_results_on_stdout():
        objects = render_jobs.of(options.pipeline, given, target, options.storage, options.trainer)
    print(f"{json.dumps(objects)}\n" if options.json else yaml_output.as_yaml(objects), end="")


def _check(options: argparse.Namespace) -> None:
    target = None if options.offline else common.target(options)
    findings = manifest_check.check(Path(options.file).expanduser(), target)
    if options.json:
        names = ("level", "line", "field", "message", "fix")
        print(json.dumps([{name: getattr(each, name) for name in names} for each in findings]))
    else:
        for finding in findings:
            print(f"{options.file}:{finding.line}: {finding}")
    levels = [finding.level for finding in findings]
    errors, warnings = levels.count(Level.ERROR), levels.count(Level.WARNING)
    if errors:
        hides = any(finding.breaks_schema and finding.level == Level.ERROR for finding in findings)
        fix = "Correct them and check again, as a misplaced field hides other faults."
        raise UsageError(f"{options.file} has {count(errors, 'error')}.", fix=fix if hides else "")
    rest = f", and {count(warnings, 'warning')}" if warnings else ""
    logger.info(f"{options.file} has no errors{rest}.")


def _list(api: Api, options: argparse.Namespace) -> None:
    rows = jobs.summaries(api)
    if not options.json:
        if not rows:
            logger.info(f"There are no jobs in the namespace {api.namespace}.")
            return
        rows = [{**row, "age": duration(row["age"])} for row in rows]
    columns = ["name", "kind", "state", "nodes", "devices", "queue", "progress", "age", "run"]
    tables.show(rows, columns, as_json=options.json)


def _status(api: Api, options: argparse.Namespace) -> None:
    status = jobs.status(api, options.name)
    if options.json:
        print(json.dumps(status))
        return
    status["age"] = duration(status["age"])
    for key in ("name", "kind", "state", "reason", "runtime", "queue", "progress", "age", "run"):
        if status[key]:
            print(f"{key:<9}{status[key]}")
    if status["pods"]:
        print()
        tables.show(status["pods"], ["node", "state", "devices", "machine", "pod"], as_json=False)


def _logs(api: Api, options: argparse.Namespace) -> None:
    def show(mark: str, lines: list[str]) -> None:
        print("\n".join(f"[{mark}] {events.render(line)}" for line in lines), flush=True)

    jobs.read_logs(api, options.name, show, node=options.node, follow=options.follow)


def _set_suspended(api: Api, options: argparse.Namespace) -> None:
    suspended = options.action == "suspend"
    if jobs.set_suspended(api, options.name, suspended):
        print(f"{'Suspended' if suspended else 'Resumed'} {options.name}")
    else:
        print(f"{options.name} {'is already' if suspended else 'was not'} suspended.")


def _delete(api: Api, options: argparse.Namespace) -> None:
    jobs.delete(api, options.name)
    print(f"Deleted {options.name}")


def _runtimes(api: Api, options: argparse.Namespace) -> None:
    columns = ["name", "kind", "framework", "gang", "image", "faults"]
    tables.show(jobs.runtime_summaries(api), columns, as_json=options.json)


_ACTIONS = {
    "list": _list,
    "status": _status,
    "logs": _logs,
    "suspend": _set_suspended,
    "resume": _set_suspended,
    "delete": _delete,
    "runtimes": _runtimes,
}

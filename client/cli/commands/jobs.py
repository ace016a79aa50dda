"""`kfp-trainjob jobs`."""

import argparse
import contextlib
import importlib
import json
import threading
import time
from collections.abc import Iterator

from kfp_trainjob.client.cli import common, tables
from kfp_trainjob.contract import events
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.cluster import lease, suspend
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kinds.trainjob import runtimes
from kfp_trainjob.launcher.kinds.trainjob.preflight import list_runtimes
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import PODS, Object, dig
from kfp_trainjob.launcher.monitor import kueue, summary
from kfp_trainjob.launcher.monitor.job_watcher import JobWatcher
from kfp_trainjob.launcher.monitor.logs import Logs
from kfp_trainjob.launcher.preflight import discovery, permissions
from kfp_trainjob.launcher.state import Phase

_MAX_NAMES = 20


def main(options: argparse.Namespace) -> None:
    if options.action in ("render", "check"):
        importlib.import_module(f"{__name__}_{options.action}").main(options)
    else:
        _ACTIONS[options.action](common.api(common.site(options)), options)


def _all(api: Api) -> list[tuple[Kind, Object]]:
    """Of every kind that is served and that this account may list, the oldest first."""
    found: list[tuple[Kind, Object]] = []
    refusals = []
    for kind in (available := discovery.served_among(api, kinds.ALL)):
        try:
            found += [(kind, job) for job in api.list(kind.resource) if not kinds.is_child(job)]
        except ApiError as error:
            if error.status != 403:
                raise
            refusals.append(error)
    if len(refusals) == len(available):
        raise refusals[0] if refusals else discovery.missing(api)
    return sorted(found, key=lambda pair: pair[1]["metadata"]["creationTimestamp"])


def _find(api: Api, name: str) -> tuple[Kind, Object]:
    jobs = _all(api)
    found = [
        (k, job)
        for k, job in jobs
        if name.lower() in (_name(job), f"{k.name}/{_name(job)}".lower())
    ]
    if len(found) > 1:
        fix = f"Write {' or '.join(f'{kind.name}/{name}' for kind, _ in found)}."
        raise UsageError(f"Several jobs are named {name}.", fix=fix)
    if found:
        return found[0]
    names = [_name(job) for _, job in jobs]
    raise UsageError(
        f"There is no job {name!r} in the namespace {api.namespace}.",
        fix=choices(name, names) if 0 < len(names) <= _MAX_NAMES else "A finished one is deleted.",
    )


def _name(job: Object) -> str:
    return str(job["metadata"]["name"])


@contextlib.contextmanager
def _viewed(api: Api, name: str) -> Iterator[JobWatcher]:
    with contextlib.closing(JobWatcher(api, *_find(api, name), kueue.workloads(api))) as view:
        view.wait_until_ready()
        yield view


def _list(api: Api, options: argparse.Namespace) -> None:
    jobs = _all(api)
    labels = {kind.pod_label_of(job) for kind, job in jobs}
    bodies = {label: api.list(PODS, labelSelector=label) for label in labels}
    if not jobs:
        permissions.namespace(api)
    rows = [summary.of_job(k, job, bodies[k.pod_label_of(job)], api.now()) for k, job in jobs]
    if not options.json:
        if not rows:
            logger.info(f"There are no jobs in the namespace {api.namespace}.")
            return
        rows = [{**row, "age": duration(row["age"])} for row in rows]
    columns = ["name", "kind", "state", "nodes", "devices", "queue", "progress", "age", "run"]
    tables.show(rows, columns, as_json=options.json)


def _status(api: Api, options: argparse.Namespace) -> None:
    with _viewed(api, options.name) as view:
        status = summary.in_full(view, api.now())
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
    lock, broken = threading.Lock(), threading.Event()

    def show(mark: str, lines: list[str]) -> None:
        try:
            with lock:
                print("\n".join(f"[{mark}] {events.render(line)}" for line in lines), flush=True)
        except BrokenPipeError:
            broken.set()
            logs.close()

    logs = Logs(api, show, follow=options.follow)
    with _viewed(api, options.name) as view, contextlib.closing(logs):
        nodes = view.kind.pod_count(view.job)
        if options.node is not None and not 0 <= options.node < nodes:
            raise UsageError(f"The job has no node {options.node}.", fix=f"Give 0 to {nodes - 1}.")
        said = None
        while not broken.is_set():
            state = view.state()
            pods = [
                p for p in view.pods if options.node in (None, None if p.initializer else p.node)
            ]
            logs.update(pods)
            if state.reason and state.reason.cause != said and not any(p.has_started for p in pods):
                said = state.reason.cause
                logger.info(f"No logs: {state.reason}")
            if not options.follow or state.phase in (Phase.SUCCEEDED, Phase.FAILED):
                logs.drain(everything=not options.follow)
                break
            time.sleep(0.1)
    if broken.is_set():
        raise BrokenPipeError


def _set_suspended(api: Api, options: argparse.Namespace) -> None:
    (kind, job), suspended = _find(api, options.name), options.action == "suspend"
    if kind.final_state(job) or job_labels.kept_as(job):
        raise UsageError(f"The job {options.name} has ended.", fix="Run its pipeline again.")
    if suspend.set_suspended(api, kind, job, suspended):
        print(f"{'Suspended' if suspended else 'Resumed'} {options.name}")
    else:
        print(f"{options.name} {'is already' if suspended else 'was not'} suspended.")


def _delete(api: Api, options: argparse.Namespace) -> None:
    kind, job = _find(api, options.name)
    api.delete(kind.resource, _name(job), kind.deletion)
    lease.delete_if_kept(api, job)
    print(f"Deleted {options.name}")


def _runtimes(api: Api, options: argparse.Namespace) -> None:
    with ignoring(404):
        found, refusals = list_runtimes(api)
        if len(refusals) == len(runtimes.KINDS):
            raise refusals[0]
        for refusal in refusals:
            logger.info(f"note: This list is partial. {refusal.message}")
        rows = [
            {
                "name": dig(runtime, "metadata")["name"],
                "kind": runtime["kind"],
                "framework": runtimes.framework(runtime),
                "gang": runtimes.gang_policy(runtime),
                "image": runtimes.node_container(runtime).get("image", ""),
                "faults": runtimes.problems(runtime),
            }
            for runtime in found
        ]
        columns = ["name", "kind", "framework", "gang", "image", "faults"]
        tables.show(rows, columns, as_json=options.json)
        return
    raise discovery.missing(api)


_ACTIONS = {
    "list": _list,
    "status": _status,
    "logs": _logs,
    "suspend": _set_suspended,
    "resume": _set_suspended,
    "delete": _delete,
    "runtimes": _runtimes,
}

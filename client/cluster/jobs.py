"""Lists, describes and controls the jobs of a namespace."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from kfp_trainjob.contract.errors import UsageError, choices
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


def _all(api: Api) -> list[tuple[Kind, Object]]:
    """Return the jobs of every served kind that this account may list, the oldest first."""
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
def _watching(api: Api, name: str) -> Iterator[JobWatcher]:
    with contextlib.closing(JobWatcher(api, *_find(api, name), kueue.workloads(api))) as view:
        view.wait_until_ready()
        yield view


def summaries(api: Api) -> list[Object]:
    jobs = _all(api)
    labels = {kind.pod_label_of(job) for kind, job in jobs}
    bodies = {label: api.list(PODS, labelSelector=label) for label in labels}
    if not jobs:
        permissions.namespace(api)
    return [summary.of_job(k, job, bodies[k.pod_label_of(job)], api.now()) for k, job in jobs]


def status(api: Api, name: str) -> Object:
    with _watching(api, name) as view:
        return summary.in_full(view, api.now())


def read_logs(
    api: Api, name: str, show: Callable[[str, list[str]], None], *, node: int | None, follow: bool
) -> None:
    """Pass each pod's mark and lines to `show`, one call at a time."""
    lock, broken = threading.Lock(), threading.Event()

    def show_alone(mark: str, lines: list[str]) -> None:
        try:
            with lock:
                show(mark, lines)
        except BrokenPipeError:
            broken.set()
            logs.close()

    logs = Logs(api, show_alone, follow=follow)
    with _watching(api, name) as view, contextlib.closing(logs):
        nodes = view.kind.pod_count(view.job)
        if node is not None and not 0 <= node < nodes:
            raise UsageError(f"The job has no node {node}.", fix=f"Give 0 to {nodes - 1}.")
        said = None
        while not broken.is_set():
            state = view.state()
            pods = [p for p in view.pods if node in (None, None if p.initializer else p.node)]
            logs.update(pods)
            if state.reason and state.reason.cause != said and not any(p.has_started for p in pods):
                said = state.reason.cause
                logger.info(f"No logs: {state.reason}")
            if not follow or state.phase in (Phase.SUCCEEDED, Phase.FAILED):
                logs.drain(everything=not follow)
                break
            time.sleep(0.1)
    if broken.is_set():
        raise BrokenPipeError


def set_suspended(api: Api, name: str, suspended: bool) -> bool:
    """Return whether that changed the job."""
    kind, job = _find(api, name)
    if kind.final_state(job) or job_labels.kept_as(job):
        raise UsageError(f"The job {name} has ended.", fix="Run its pipeline again.")
    return suspend.set_suspended(api, kind, job, suspended)


def delete(api: Api, name: str) -> None:
    kind, job = _find(api, name)
    api.delete(kind.resource, _name(job), kind.deletion)
    lease.delete_if_kept(api, job)


def runtime_summaries(api: Api) -> list[Object]:
    with ignoring(404):
        found, refusals = list_runtimes(api)
        if len(refusals) == len(runtimes.KINDS):
            raise refusals[0]
        for refusal in refusals:
            logger.info(f"note: This list is partial. {refusal.message}")
        return [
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
    raise discovery.missing(api)

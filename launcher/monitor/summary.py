"""A job and its nodes as plain rows, for `kfp-trainjob jobs`."""

import contextlib
import json
from collections.abc import Sequence

from kfp_trainjob.contract.failure import first_failure
from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.launcher import diagnose
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kube.objects import Object, dig, is_deleting, timestamp
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.monitor.job_watcher import JobWatcher
from kfp_trainjob.launcher.state import Reason

_ODH_STATUS = "trainer.opendatahub.io/trainerStatus"


def of_job(kind: Kind, job: Object, pod_bodies: Sequence[Object], now: float) -> Object:
    name = job["metadata"]["name"]
    label = kind.pod_label_of(job)
    own = [body for body in pod_bodies if dig(body, "metadata", "labels").get(label) == name]
    return {
        "name": name,
        "kind": kind.name,
        "state": _state(kind, job, [kind.pod(body, job) for body in own]),
        "nodes": kind.nodes(job),
        "devices": kind.devices(job),
        "runtime": dig(job, "spec", "runtimeRef").get("name", ""),
        "queue": job_labels.queue_of(job),
        "progress": _progress(job),
        "age": max(round(now - timestamp(job["metadata"]["creationTimestamp"])), 0),
        "run": dig(job, "metadata", "annotations").get(job_labels.RUN, ""),
    }


def in_full(view: JobWatcher, now: float) -> Object:
    state = view.state()
    row = of_job(view.kind, view.job, [pod.body for pod in view.pods], now)
    reason = str(state.reason or "")
    if first_failure(state.failures):
        error = diagnose.explain(row["name"], state, follows_log=False)
        last = error.evidence.rstrip().rpartition("\n")[2]
        reason = f"{error.message} {error.fix} {Reason('', last).evidence_line}"
    elif job_labels.kept_as(view.job) == "failed" and not view.kind.final_state(view.job):
        reason = "its step gave it up and kept it. That step's log says why."
    elif state.reason and state.reason.is_suspension:
        row["state"] = "Suspended"
    pods = [
        {
            "node": pod.initializer or pod.title or pod.node,
            "state": _pod_state(pod),
            "devices": pod.devices,
            "machine": pod.body["spec"].get("nodeName", ""),
            "pod": pod.name,
        }
        for pod in view.pods
    ]
    return {**row, "reason": reason.strip(), "pods": pods}


def _state(kind: Kind, job: Object, pods: Sequence[Pod]) -> str:
    if is_deleting(job):
        return "Deleting"
    if kept := job_labels.kept_as(job):
        return kept.title()
    if ending := kind.final_state(job):
        return ending.phase.name.title()
    if kind.is_suspended(job):
        return "Queued" if job_labels.queue_of(job) else "Suspended"
    live = [pod for pod in pods if not pod.is_deleting]
    if any(pod.failure for pod in live):
        return "Failing"
    started = {pod.display_name for pod in live if pod.has_started and not pod.initializer}
    return "Running" if len(started) >= kind.pod_count(job) else "Starting"


def _pod_state(pod: Pod) -> str:
    if pod.is_deleting:
        return "Stopping"
    if failure := pod.failure:
        return "OOMKilled" if failure.out_of_memory else f"Failed ({failure.ending})"
    if pod.is_unreachable:
        return "Unreachable"
    return str(dig(pod.status, "state", "waiting").get("reason") or pod.phase)


def _progress(job: Object) -> str:
    status = dig(job, "status", "trainerStatus")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        status = status or json.loads(dig(job, "metadata", "annotations")[_ODH_STATUS])
        done, left = status["progressPercentage"], status.get("estimatedRemainingSeconds")
        return f"{done:d}%" + (f", {duration(left)} left" if left else "")
    return ""

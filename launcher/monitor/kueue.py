"""Reads Kueue's Workload, to say why a job is in a queue."""

import re

from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ignoring
from kfp_trainjob.launcher.kube.objects import Object, Resource, condition, is_true
from kfp_trainjob.launcher.state import Phase, Reason, State

GROUP = "kueue.x-k8s.io"


def workloads(api: Api) -> Resource | None:
    """Return the served Workload resource, or None if Kueue is not installed."""
    with ignoring(403, 404):
        served = api.call("GET", f"/apis/{GROUP}")
        return Resource(served["preferredVersion"]["groupVersion"], "workloads")
    return None


def selector(job: Object) -> str:
    return f"{GROUP}/job-uid={job['metadata']['uid']}"


def is_admitted(workload: Object) -> bool:
    is_active = workload["spec"].get("active", True) and not is_true(workload, "Evicted")
    return bool(is_active) and is_true(workload, "Admitted")


def resume_command(job: Object) -> str:
    name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
    return f"`kfp-trainjob jobs resume {name} -n {namespace}`"


def without_workload(job: Object) -> Reason:
    """Guess why there is no Workload, since Kueue says that only in its own log."""
    fix = "If this lasts, check that Kueue is running and manages this kind of job."
    if priority := job_labels.priority_of(job):
        fix = f"The likely cause is that there is no WorkloadPriorityClass {priority}. "
        fix += "Check priority, and that Kueue is running."
    cause = f"Kueue has made no Workload for the job, in the queue {job_labels.queue_of(job)}"
    return Reason(cause, fix=fix, is_routine=True)


def state_of(workload: Object, job: Object) -> State:
    """Return the state of a suspended job."""
    evicted = condition(workload, "Evicted") if is_true(workload, "Evicted") else {}
    why, is_active = evicted.get("reason", ""), workload["spec"].get("active", True)
    if not is_active and why.startswith("DeactivatedDueTo"):  # Kueue did it, and not a person.
        seen = f"{why}: {evicted.get('message')}"
        return State(Phase.FAILED, Reason("Kueue has given it up", seen, "Correct what it names."))
    if not workload["spec"].get("queueName"):
        cause = "Kueue holds every job in this namespace, and this one names no queue"
        return State(Phase.STARTING, Reason(cause, fix="Set queue to one of its LocalQueues."))
    if is_admitted(workload):
        return State(Phase.STARTING, _explain(workload, job))
    # Without this, a job that can never start would be evicted and admitted for ever.
    is_still_starting = is_active and why in ("", "PodsReadyTimeout")
    return State(Phase.QUEUED, _explain(workload, job), is_still_starting=is_still_starting)


def _explain(workload: Object, job: Object) -> Reason:
    queue = f"the queue {workload['spec'].get('queueName')}"
    quota, evicted = condition(workload, "QuotaReserved"), condition(workload, "Evicted")
    message = quota.get("message", "")
    if workload["spec"].get("active") is False:
        cause = "the job is suspended: its Kueue Workload is deactivated"
        fix = f"To go on, run {resume_command(job)}."
        return Reason(cause, evicted.get("message", ""), fix, is_suspension=True)
    if is_true(workload, "Evicted"):
        what = "preempted" if evicted.get("reason") == "Preempted" else "evicted"
        seen = f"{evicted.get('reason')}: {evicted.get('message')}"
        fix = "It starts again when it is admitted."
        return Reason(f"Kueue {what} the job, and it is back in {queue}", seen, fix)
    if is_true(workload, "Admitted"):
        fix = "If this lasts, Kueue's log says why."
        return Reason("Kueue has admitted the job, but not resumed it", "", fix, is_routine=True)
    if is_true(workload, "QuotaReserved"):
        checks = workload["status"].get("admissionChecks", [])
        seen = "; ".join(f"{c['name']}: {c['state']} {c.get('message', '')}" for c in checks)
        return Reason(f"the job has quota in {queue}, and waits for admission checks", seen)
    if not quota:
        return Reason(f"the job is in {queue}, and Kueue has not yet judged it", is_routine=True)
    if "maximum capacity" in message:
        fix = "Ask for less, or choose another queue."
        return Reason(f"the job is larger than all the quota of {queue}", message, fix)
    if re.search(r"(?i)insufficient|quota", message) and quota.get("reason") != "Inadmissible":
        fix = "It starts when other jobs end. This does not count against timeout."
        return Reason(f"the job waits for quota in {queue}", message, fix)
    fix = "Check queue, and the state of its ClusterQueue."
    return Reason(f"Kueue cannot admit the job to {queue}", message, fix)

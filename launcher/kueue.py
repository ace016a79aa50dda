"""Kueue's Workload: why a job is in a queue, and how to hold it there."""

import re

from kfp_trainjob.launcher.api import Api, ignoring
from kfp_trainjob.launcher.objects import Object, Resource, condition, holds
from kfp_trainjob.launcher.state import Reason

GROUP = "kueue.x-k8s.io"


def workloads(api: Api) -> Resource | None:
    """None where Kueue is not installed."""
    with ignoring(403, 404):
        served = api.call("GET", f"/apis/{GROUP}")
        return Resource(served["preferredVersion"]["groupVersion"], "workloads")
    return None


def selector(job: Object) -> str:
    return f"{GROUP}/job-uid={job['metadata']['uid']}"


def is_admitted(workload: Object) -> bool:
    is_active = workload["spec"].get("active", True) and not holds(workload, "Evicted")
    return bool(is_active) and holds(workload, "Admitted")


def explain(workload: Object, job_name: str) -> Reason:
    queue = f"the queue {workload['spec'].get('queueName')}"
    quota, evicted = condition(workload, "QuotaReserved"), condition(workload, "Evicted")
    message = quota.get("message", "")
    if workload["spec"].get("active") is False:
        return Reason(
            "the job is suspended: its Kueue Workload is deactivated",
            evicted.get("message", ""),
            f"To go on, run `kfp-trainjob jobs resume {job_name}`.",
            is_suspension=True,
        )
    if holds(workload, "Evicted"):
        what = "preempted" if evicted.get("reason") == "Preempted" else "evicted"
        return Reason(
            f"Kueue {what} the job, and it is back in {queue}",
            f"{evicted.get('reason')}: {evicted.get('message')}",
            "It starts again when it is admitted.",
        )
    if holds(workload, "Admitted"):
        fix = "If this lasts, Kueue's log says why."
        return Reason("Kueue has admitted the job, and has not resumed it", "", fix, routine=True)
    if holds(workload, "QuotaReserved"):
        checks = workload["status"].get("admissionChecks", [])
        seen = "; ".join(f"{c['name']}: {c['state']} {c.get('message', '')}" for c in checks)
        return Reason(f"the job has quota in {queue}, and waits for admission checks", seen)
    if not quota:
        return Reason(f"the job is in {queue}, and Kueue has not yet judged it", routine=True)
    if "maximum capacity" in message:
        fix = "Ask for less, or choose another queue."
        return Reason(f"the job is larger than all the quota of {queue}", message, fix)
    if re.search(r"(?i)insufficient|quota", message) and quota.get("reason") != "Inadmissible":
        fix = "It starts when other jobs end. This does not count against timeout."
        return Reason(f"the job waits for quota in {queue}", message, fix)
    fix = "Check queue, and the state of its ClusterQueue."
    return Reason(f"Kueue cannot admit the job to {queue}", message, fix)

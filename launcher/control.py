"""What can be done to a job that exists: hold it, let it go on, and keep it."""

from kfp_trainjob.launcher import kueue
from kfp_trainjob.launcher.api import Api, ignoring
from kfp_trainjob.launcher.kinds import trainjob
from kfp_trainjob.launcher.objects import CONFIG_MAPS, Object, dig, owned_by

KEPT = "kfp-trainjob/kept"


def set_suspended(api: Api, job: Object, suspended: bool) -> bool:
    """Returns whether that was a change.

    Kueue owns `suspend` on its jobs and would undo a change, so there the Workload is told.
    """
    resource = kueue.workloads(api) if kueue.queue_of(job) else None
    if resource and (found := api.list(resource, labelSelector=kueue.selector(job))):
        changed = [each for each in found if each["spec"].get("active", True) == suspended]
        for workload in changed:
            api.patch(resource, workload["metadata"]["name"], {"spec": {"active": not suspended}})
        return bool(changed)
    api.patch(trainjob.JOBS, job["metadata"]["name"], {"spec": {"suspend": suspended}})
    return trainjob.is_suspended(job) != suspended


def keep(api: Api, job: Object, succeeded: bool) -> None:
    """Frees it from the lease. One that has not ended is suspended first, to free its GPUs."""
    name = job["metadata"]["name"]
    # Marked first, so that a restarted step never adopts a job that was given up.
    mark = {KEPT: "succeeded" if succeeded else "failed"}
    api.patch(trainjob.JOBS, name, {"metadata": {"labels": mark}})
    if not trainjob.ending(job):
        set_suspended(api, job, True)
    api.patch(trainjob.JOBS, name, {"metadata": {"ownerReferences": None}})
    owners = owned_by(job, trainjob.JOBS.api_version, trainjob.KIND)
    with ignoring(404):
        api.patch(CONFIG_MAPS, name, {"metadata": {"ownerReferences": owners}})


def kept_as(job: Object) -> str:
    return str(dig(job, "metadata", "labels").get(KEPT, ""))

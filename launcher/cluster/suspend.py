"""Suspends, resumes and keeps a job that exists."""

from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.retry import backoff, poll
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import CONFIG_MAPS, PODS, Object, owned_by
from kfp_trainjob.launcher.kube.pod_status import may_be_running
from kfp_trainjob.launcher.monitor import kueue


def set_suspended(api: Api, kind: Kind, job: Object, suspended: bool) -> bool:
    """Suspend or resume a job, and return whether that changed anything.

    Kueue owns `suspend` on its jobs and would undo a change, so there the Workload is told.
    """
    if suspended and (why := kind.why_not_suspendable(job)):
        raise ApiError(422, f"The job cannot be suspended: {why}.", fix="Delete it instead.")
    if not suspended and kind.is_suspended(job):
        _wait_for_old_pods(api, kind, job)
    resource = kueue.workloads(api) if job_labels.queue_of(job) else None
    if resource and (found := api.list(resource, labelSelector=kueue.selector(job))):
        changed = [each for each in found if each["spec"].get("active", True) == suspended]
        for workload in changed:
            api.patch(resource, workload["metadata"]["name"], {"spec": {"active": not suspended}})
        return bool(changed)
    api.patch(kind.resource, job["metadata"]["name"], kind.suspend_patch(suspended))
    return kind.is_suspended(job) != suspended


def _wait_for_old_pods(api: Api, kind: Kind, job: Object) -> None:
    """Wait before a resume, or the new pods would run beside those that are still saving."""
    has_said = False
    for waited in poll(backoff(longest=2, factor=1.2)):
        with ignoring(403):
            bodies = api.list(PODS, labelSelector=kind.selector_for(job))
            if any(may_be_running(body, api.now(), waited) for body in bodies):
                if waited > 3 and not has_said:
                    has_said = True
                    logger.info("Waiting: the job's pods are still stopping.")
                continue
        return


def keep(api: Api, kind: Kind, job: Object, succeeded: bool, config_maps: list[str]) -> None:
    """Detach a job from its lease. An unfinished job is suspended first, to free its GPUs."""
    name = job["metadata"]["name"]
    # The label is set first, so that a restarted step never adopts a job that was given up.
    mark = {job_labels.KEPT: "succeeded" if succeeded else "failed"}
    api.patch(kind.resource, name, {"metadata": {"labels": mark}})
    if not kind.final_state(job):
        set_suspended(api, kind, job, True)
    api.patch(kind.resource, name, {"metadata": {"ownerReferences": None}})
    owners = owned_by(job, kind.resource.api_version, kind.name)
    for each in config_maps:
        with ignoring(404):
            api.patch(CONFIG_MAPS, each, {"metadata": {"ownerReferences": owners}})

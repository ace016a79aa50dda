"""Runs a request's job until it has a checkpoint, on this computer or on a cluster."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.components.config.site import image_for
from kfp_trainjob.components.steps.common.context import LOCAL, Context
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.launcher import kinds, lifecycle
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.batch_job import BatchJob
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import dig, main_container
from kfp_trainjob.launcher.limits import Limits
from kfp_trainjob.launcher.local.backend import LocalJob
from kfp_trainjob.launcher.metric_history import MetricHistory
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import read_manifest
from kfp_trainjob.trainer.node.output import commit_external


def perform(request: Request, context: Context) -> MetricHistory:
    uri = request.spec.checkpoint_uri

    def is_committed() -> bool:
        return context.reaches_storage and read_manifest(open_store(uri)) is not None

    job: lifecycle.Backend
    if context.backend == LOCAL:
        job = LocalJob(request)
    else:
        from kfp_trainjob.launcher.cluster.backend import ClusterJob

        # KFP may start a step again after it has deleted its job. Without the storage to look
        # at, only the lease can say that the work is done.
        linger = context.in_pod and not context.reaches_storage
        job = ClusterJob(request, is_committed, linger=linger)
    lifecycle.run(job, request.limits, then=functools.partial(_commit, request, context))
    if context.reaches_storage and not is_committed():
        raise Error(
            f"The job finished, but there is no checkpoint at {uri}.",
            fix="Check that its pods and this step reach the same storage.",
        )
    return job.output.history


def _commit(request: Request, context: Context) -> None:
    """Commit the output of a job whose pods do not run our bootstrap, which would do it."""
    if request.has_bootstrap and not request.spec.manifest:
        return
    if context.reaches_storage:
        with tempfile.TemporaryDirectory() as folder:
            (code := Path(folder, "code")).write_bytes(request.code)
            spec = replace(request.spec, nodes=request.num_nodes)
            commit_external.commit(spec, code if request.code else None)
        return
    from kfp_trainjob.launcher.cluster.backend import ClusterJob

    # As the same user, so that it can read the files.
    kind = kinds.of(request.documents[0]) if request.documents else None
    theirs = next(kind.templates(request.documents[0]), {}) if kind else {}
    container = {"name": "node", "securityContext": main_container(theirs).get("securityContext")}
    pod = {"securityContext": dig(theirs, "spec").get("securityContext"), "containers": [container]}
    patch = merge({}, {"pod": {"spec": {**pod, "containers": [merge({}, container)]}}})
    # In the job's queue, since Kueue may hold every Job that names none.
    sent = job_labels.as_sent(request)
    queue, priority = job_labels.queue_of(sent), job_labels.priority_of(sent)
    placement = replace(request.placement, queue=queue, priority=priority, gang="", keep_job=False)
    placement = replace(placement, mounts=(), secret_env={}, patch=patch)
    image = image_for(context.site, "launcher")
    own = Request(
        key=f"{request.key}-commit",
        spec=replace(request.spec, image=image, command=[]),
        code=request.code,
        num_nodes=request.num_nodes,
        placement=placement,
        limits=Limits(startup_timeout=request.limits.startup_timeout),
        kind=BatchJob.name,
    )
    lifecycle.run(ClusterJob(own, lambda: False, linger=False), own.limits)

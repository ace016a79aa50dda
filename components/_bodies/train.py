"""Runs the job, here or on a cluster."""

import base64
import os
import time

from kfp_trainjob.components import _pointers, _reports, _request
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.components._context import LOCAL, Context
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.launcher import run as lifecycle
from kfp_trainjob.launcher.history import History
from kfp_trainjob.launcher.local import LocalJob
from kfp_trainjob.launcher.request import Request, derive_key
from kfp_trainjob.storage.checkpoints import read_manifest
from kfp_trainjob.storage.store import open_store


def run(step: Step) -> tuple[str]:
    output, run_id, began = step.inputs["checkpoint"], step.inputs["run_id"], time.monotonic()
    request = _request.build(
        step.arguments,
        step.context,
        key=derive_key("train", run_id, output.uri),
        run_id=run_id,
        code=base64.b64decode(step.inputs["code"]),
    )
    history = perform(request, step.context)
    _pointers.write(output, "checkpoint", request.spec.checkpoint_uri)
    report = step.inputs.get("report")
    # A resumed run finds its job finished, and the report from that time has the curves.
    if history.points or not (report and os.path.exists(report.path)):
        _reports.write(step.inputs, lambda: _reports.training(request, history, began))
    return (request.spec.checkpoint_uri,)


def perform(request: Request, context: Context) -> History:
    uri = request.spec.checkpoint_uri

    def is_committed() -> bool:
        return context.reaches_storage and read_manifest(open_store(uri)) is not None

    job: lifecycle.Backend
    if context.backend == LOCAL:
        job = LocalJob(request)
    else:
        from kfp_trainjob.launcher.cluster import ClusterJob

        # KFP may start a step again after it has deleted its job. Without the storage to look
        # at, only the lease can say that the work is done.
        linger = context.in_pod and not context.reaches_storage
        job = ClusterJob(request, is_committed, linger=linger)
    lifecycle.run(job, request.limits)
    if context.reaches_storage and not is_committed():
        raise Error(
            f"The job finished, but there is no checkpoint at {uri}.",
            fix="Check that its pods and this step reach the same storage.",
        )
    return job.output.history

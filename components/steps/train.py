"""Runs the job, and gives its checkpoint and its report to KFP."""

import base64
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import artifacts, build_request, run_job, trial_scores
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract import checkpoint_manifest, env, layout, params
from kfp_trainjob.contract.errors import Error, Stopped, StorageError, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher.request import Request, derive_key
from kfp_trainjob.storage.backends.base import Store, open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import read_manifest
from kfp_trainjob.storage.registry import holds
from kfp_trainjob.trainer.node import warm_start
from kfp_trainjob.trainer.runtime import provenance, resume_guard


def run(step: Step) -> tuple[str]:
    if "trial" not in step.arguments:
        return (_train(step),)
    # A failed step would sink the sweep, so a trial's outcome travels in place of its URI.
    trial = params.decode(step.arguments["trial"], "trial")
    # Without a direction no trial can win, so none starts once the first score has shown that.
    is_checked = trial.get("needs_direction") and step.context.reaches_storage
    if is_checked and (
        earlier := _runs(step).read(_mark(step), checkpoint_manifest.MAX_MANIFEST_BYTES)
    ):
        _check_direction(params.decode(earlier.decode(), "trial"))
    try:
        trial["uri"] = _train(step)
    except Stopped:
        raise
    except Error as error:
        if error.is_the_clusters or isinstance(error, StorageError):
            error.message = f"Trial {trial['number']} could not be run. {error.message}"
            error.fix = f"{error.fix} The sweep fails, since this trial might have won.".strip()
            raise
        error.log()
        logger.info(f"Trial {trial['number']} has failed, and the sweep goes on.")
        trial["error"] = " ".join([error.message, *error.evidence.splitlines()[-1:]])[:400]
    if is_checked and "uri" in trial:
        try:
            _check_direction(trial)
        except UsageError:
            _runs(step).write(_mark(step), params.encode(trial).encode())
            raise
    return (params.encode(trial),)


def _check_direction(trial: Mapping[str, Any]) -> None:
    if score := trial_scores.read(trial):
        trial_scores.direction([score])


def _runs(step: Step) -> Store:
    return open_store(str(step.context.storage / layout.RUNS))


def _mark(step: Step) -> str:
    """Return a name that the trials of one sweep share, since a failed one stops no other."""
    sweep = checkpoint_manifest.digest_of([step.inputs["arguments"], step.inputs["code"]])
    return f"{step.inputs['run_id']}/no-direction-{sweep[-16:]}"


def _train(step: Step) -> str:
    output, run_id, began = step.inputs["checkpoint"], step.inputs["run_id"], time.monotonic()
    request = build_request.build(
        step.arguments,
        step.context,
        key=derive_key("train", run_id, output.uri),
        run_id=run_id,
        code=base64.b64decode(step.inputs["code"]),
    )
    if request.spec.in_pod and step.context.reaches_storage:
        _check_finished_job(request)
    if request.spec.warm_start and step.context.reaches_storage:
        _hold_warm_start(request)
    history = run_job.perform(request, step.context)
    variables = {name: value for name, value in request.env.items() if name != env.TO_EXPAND}
    variables |= step.arguments.get("env", {})  # Each later step expands them for itself.
    artifacts.write(output, "checkpoint", request.spec.checkpoint_uri, variables)
    report = step.inputs["report"]
    # A resumed run finds its job finished, and the report from that time has the curves.
    if history.series or not os.path.exists(report.path):
        pages.write(report, lambda: pages.training(request, history, began))
    return request.spec.checkpoint_uri


def _hold_warm_start(request: Request) -> None:
    """Do it now, since the job may wait in a queue for longer than the retention lasts."""
    spec = request.spec
    job = open_store(spec.folder)
    if spec.in_pod and not spec.warm_start.startswith(("s3://", f"{spec.storage}/")):
        return  # Perhaps only its pods reach it.
    if not read_manifest(open_store(spec.checkpoint_uri)) and not warm_start.newest_save(job):
        holds.warm_start_of(job, spec.warm_start)


def _check_finished_job(request: Request) -> None:
    """No pod starts for a job that has finished, so none can refuse a changed one."""
    uri = request.spec.checkpoint_uri
    if (manifest := read_manifest(open_store(uri))) is None or env.RESUME_CHANGED in request.env:
        return
    with tempfile.TemporaryDirectory() as folder:
        (code := Path(folder, "code")).write_bytes(request.code)
        own = resume_guard.of_job(provenance.describe(request.spec, code if request.code else None))
    resume_guard.refuse(uri, resume_guard.changes(resume_guard.of_job(manifest.details), own))

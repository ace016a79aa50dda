"""Runs the uploader in a process of its own, so that no tracker can fail or slow a job."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env, layout
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.subprocesses import module_command
from kfp_trainjob.trainer.runtime.topology import Topology
from kfp_trainjob.trainer.tracking.base import EVENTS_FILE, REQUEST_FILE, TrackedRun

_TIMEOUT_SECONDS, _TIMEOUT_WHEN_KILLED = 30, 2


@dataclass
class Outcome:
    status: str = "KILLED"


@contextlib.contextmanager
def track_job(spec: JobSpec, work: Path, here: Topology) -> Iterator[Outcome]:
    """Upload rank 0's metrics while the block runs. The caller sets the outcome's status."""
    outcome = Outcome()
    if not spec.tracking or not here.stores or (here.node and not here.is_elastic):
        yield outcome
        return
    run = TrackedRun(
        spec.folder,
        spec.in_pod,
        spec.pip_index,
        params={**spec.params, "num_nodes": spec.nodes, "procs_per_node": spec.procs},
        tags={"run_id": spec.run_id, "checkpoint_uri": spec.checkpoint_uri},
        # Any node of an elastic job may turn out to have rank 0, and only that one may upload.
        starts_with_first_metric=here.is_elastic,
        **spec.tracking,
    )
    (work / "tracking").mkdir()
    os.environ[env.METRICS_FILE] = str(work / "tracking" / EVENTS_FILE)
    with _uploader(run, work / "tracking", outcome):
        yield outcome


def add_to_run(
    settings: Mapping[str, Any],
    checkpoint_uri: str,
    *,
    in_pod: bool,
    index: str,
    metrics: Mapping[str, float] = {},
    tags: Mapping[str, str] = {},
) -> None:
    """Add metrics or tags to the MLflow run of the job that made a checkpoint."""
    job, _, name = checkpoint_uri.rpartition("/")
    if name == layout.FINAL and layout.locate(checkpoint_uri) and settings.get("mlflow"):
        mlflow = settings["mlflow"]
        run = TrackedRun(job, in_pod, index, mlflow, tags=dict(tags), metrics=dict(metrics))
        with tempfile.TemporaryDirectory() as folder, _uploader(run, Path(folder), Outcome("")):
            pass


@contextlib.contextmanager
def _uploader(run: TrackedRun, folder: Path, outcome: Outcome) -> Iterator[None]:
    (folder / REQUEST_FILE).write_text(json.dumps(asdict(run)))
    (folder / EVENTS_FILE).touch()
    command = module_command(f"{__package__}.uploader", str(folder))
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        try:
            yield
        finally:
            try:
                timeout = _TIMEOUT_WHEN_KILLED if outcome.status == "KILLED" else _TIMEOUT_SECONDS
                process.communicate(outcome.status, timeout)
            except subprocess.TimeoutExpired:
                logger.warning("Tracking did not finish in time, so its last metrics are lost.")
            finally:
                process.kill()

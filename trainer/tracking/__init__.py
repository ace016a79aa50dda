"""Sends a job's figures to MLflow and TensorBoard, from a process whose fate the job ignores."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env, layout
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.subprocesses import module_command
from kfp_trainjob.trainer.node.topology import Topology

__all__: list[str] = []

_PATIENCE, _HURRIED_PATIENCE = 30, 2


@dataclass
class Ending:
    status: str = "KILLED"


@contextlib.contextmanager
def followed(spec: JobSpec, work: Path, here: Topology) -> Iterator[Ending]:
    """Rank 0's lines of figures reach the follower through a file."""
    ending = Ending()
    if not spec.tracking or not here.stores or (here.node and not here.is_elastic):
        yield ending
        return
    order = {**spec.tracking, "job": spec.folder, "in_pod": spec.in_pod, "index": spec.pip_index}
    order["params"] = {**spec.params, "num_nodes": spec.nodes, "procs_per_node": spec.procs}
    order["tags"] = {"run_id": spec.run_id, "checkpoint_uri": spec.checkpoint_uri}
    # Any node of an elastic job may turn out to have rank 0, and only that one may speak.
    order["is_lazy"] = here.is_elastic
    (work / "tracking").mkdir()
    os.environ[env.FIGURES_FILE] = str(work / "tracking" / "lines")
    with _follower(order, work / "tracking", ending):
        yield ending


def note(settings: Mapping[str, Any], checkpoint_uri: str, *, in_pod: bool, **facts: Any) -> None:
    """Adds `metrics` or `tags` to the MLflow run of the job that made a checkpoint."""
    job, _, name = checkpoint_uri.rpartition("/")
    if name == layout.FINAL and layout.locate(checkpoint_uri) and settings.get("mlflow"):
        order = {"mlflow": settings["mlflow"], "job": job, "in_pod": in_pod, **facts}
        with tempfile.TemporaryDirectory() as folder, _follower(order, Path(folder), Ending("")):
            pass


@contextlib.contextmanager
def _follower(order: Mapping[str, Any], folder: Path, ending: Ending) -> Iterator[None]:
    (folder / "order.json").write_text(json.dumps(order))
    (folder / "lines").touch()
    command = module_command(f"{__name__}.uploader", str(folder))
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        try:
            yield
        finally:
            try:
                hurry = ending.status == "KILLED"
                process.communicate(ending.status, _HURRIED_PATIENCE if hurry else _PATIENCE)
            except subprocess.TimeoutExpired:
                logger.warning("Tracking did not finish in time, so its last figures are lost.")
            finally:
                process.kill()

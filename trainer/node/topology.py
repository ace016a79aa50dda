"""Where a process stands in its job, from the variables that its operator has set."""

import json
import os
from dataclasses import dataclass

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec

_INDEXES = {"jax": "JAX_PROCESS_ID", "xgboost": "DMLC_TASK_ID"}


@dataclass(frozen=True)
class Topology:
    node: int
    nodes: int  # Those whose files make the checkpoint.
    title: str = ""  # Where it is not called "node N".
    stores: bool = True  # Of a TFJob, only the chief does.
    is_elastic: bool = False


def find(mode: str, spec: JobSpec) -> Topology:
    if mode == "tensorflow":
        return _in_tf_config()
    if mode == "mpi-rank":
        return Topology(int(os.environ["OMPI_COMM_WORLD_RANK"]) // spec.procs, spec.nodes)
    if mode in ("mpirun", "ray", "commit"):
        return Topology(
            0, 1, {"mpirun": "the launcher", "ray": "the driver"}.get(mode, "the commit")
        )
    variable = _INDEXES.get(mode, "PET_NNODES")
    if variable not in os.environ:
        raise UsageError(
            f"Trainer did not set {variable}, so the nodes cannot find each other.",
            fix=f"Choose a runtime with mlPolicy.{spec.framework}, such as "
            f"{spec.framework}-distributed, or set framework.",
        )
    if mode != "torchrun":
        return Topology(int(os.environ[variable]), spec.nodes)
    if env.NODE in os.environ:
        return Topology(int(os.environ[env.NODE]), 1, is_elastic=True)
    return Topology(int(os.environ.get("PET_NODE_RANK", "0")), int(os.environ[variable]))


def _in_tf_config() -> Topology:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    task = config.get("task", {"type": "worker", "index": 0})
    role, index = task["type"], task["index"]
    leader = next(
        (name for name in ("chief", "master") if name in config.get("cluster", {})), "worker"
    )
    title = role if role in ("chief", "master") else f"{role} {index}"
    return Topology(0, 1, title, stores=(role, index) == (leader, 0))

"""The processes that stand for a job's pods on this computer, wired as its operator wires them."""

import json
import uuid
from dataclasses import dataclass, field

from kfp_trainjob.contract import env
from kfp_trainjob.contract.util import ports
from kfp_trainjob.contract.util.ports import HOST
from kfp_trainjob.launcher.request import Request


@dataclass(frozen=True)
class PodProcess:
    mark: str
    variables: dict[str, str] = field(default_factory=dict)
    nodes: tuple[int, ...] = ()  # Whose GPUs it gets.
    leads: bool = True  # The job has succeeded once all that lead have.


def pod_processes(request: Request) -> list[PodProcess]:
    framework, count = request.spec.framework, request.num_nodes
    if framework == "tensorflow":
        return _tensorflow(request)
    if framework in ("mpi", "ray"):
        mark = "launcher" if framework == "mpi" else "driver"
        return [PodProcess(mark, {"MASTER_PORT": str(ports.free(1)[0])}, tuple(range(count)))]
    port, session = str(ports.free(1)[0]), uuid.uuid4().hex

    def wiring(node: str) -> dict[str, str]:
        if framework == "jax":
            size = {"JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": node}
            names = ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS")
            return size | dict.fromkeys(names, f"{HOST}:{port}")
        if framework == "xgboost":
            size = {"DMLC_NUM_WORKER": str(count), "DMLC_TASK_ID": node}
            return size | {"DMLC_TRACKER_URI": HOST, "DMLC_TRACKER_PORT": port}
        size = {"PET_NNODES": str(count), "PET_NPROC_PER_NODE": str(request.procs)}
        if request.spec.manifest and request.kind == "PyTorchJob":
            size |= {"MASTER_ADDR": HOST, "MASTER_PORT": port, "RANK": node}
            size["WORLD_SIZE"] = str(count * request.procs)
        if not request.min_nodes:
            return size | {"PET_NODE_RANK": node, "PET_MASTER_ADDR": HOST, "PET_MASTER_PORT": port}
        size |= {"PET_NNODES": f"{request.min_nodes}:{count}", env.NODE: node}
        size |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ID": session, "PET_LOCAL_ADDR": HOST}
        return size | {"PET_RDZV_ENDPOINT": f"{HOST}:{port}"}

    return [
        PodProcess(
            f"node {node}", {**wiring(str(node)), "JOB_COMPLETION_INDEX": str(node)}, (node,)
        )
        for node in range(count)
    ]


def _tensorflow(request: Request) -> list[PodProcess]:
    servers = request.parameter_servers
    roles = {"chief": min(servers, 1), "worker": request.num_nodes, "ps": servers}
    tasks = [(role, index) for role, count in roles.items() for index in range(count)]
    cluster: dict[str, list[str]] = {}
    for (role, _), port in zip(tasks, ports.free(len(tasks)), strict=True):
        cluster.setdefault(role, []).append(f"{HOST}:{port}")

    def part(role: str, index: int) -> PodProcess:
        config = {
            "cluster": cluster,
            "task": {"type": role, "index": index},
            "environment": "cloud",
        }
        return PodProcess(
            role if role == "chief" else f"{role} {index}",
            {"TF_CONFIG": json.dumps(config)} if len(tasks) > 1 else {},
            (index,) if role == "worker" else (),
            leads=(role, index) == tasks[0],
        )

    return [part(*task) for task in tasks]

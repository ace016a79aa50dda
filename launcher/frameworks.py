"""The training frameworks: how many processes each runs, and how they find each other locally."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util import ports, quantities
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.ports import HOST
from kfp_trainjob.launcher.finding import Finding, Level


@dataclass(frozen=True)
class PodProcess:
    """A process that stands for one of a job's pods in a local run."""

    display_name: str
    variables: dict[str, str] = field(default_factory=dict)
    nodes: tuple[int, ...] = ()  # The nodes whose GPUs it gets.
    is_leader: bool = True  # The job has succeeded once all its leaders have.


# Takes the number of nodes and the number of processes on each.
Layout = Callable[[int, int], list[PodProcess]]


def one_process_per_node(nodes: int, wiring: Callable[[str], dict[str, str]]) -> list[PodProcess]:
    """Return a process for each node, with the variables that `wiring` gives for its rank."""
    variables = [wiring(str(node)) | {"JOB_COMPLETION_INDEX": str(node)} for node in range(nodes)]
    return [PodProcess(f"node {node}", variables[node], (node,)) for node in range(nodes)]


def _torch_layout(nodes: int, procs: int) -> list[PodProcess]:
    shared = {"PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": str(procs)}
    shared |= {"PET_MASTER_ADDR": HOST, "PET_MASTER_PORT": str(ports.free(1)[0])}
    return one_process_per_node(nodes, lambda rank: shared | {"PET_NODE_RANK": rank})


def _jax_layout(nodes: int, procs: int) -> list[PodProcess]:
    addresses = ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS")
    shared = dict.fromkeys(addresses, f"{HOST}:{ports.free(1)[0]}")
    shared["JAX_NUM_PROCESSES"] = str(nodes)
    return one_process_per_node(nodes, lambda rank: shared | {"JAX_PROCESS_ID": rank})


def _xgboost_layout(nodes: int, procs: int) -> list[PodProcess]:
    shared = {"DMLC_TRACKER_URI": HOST, "DMLC_TRACKER_PORT": str(ports.free(1)[0])}
    shared["DMLC_NUM_WORKER"] = str(nodes)
    return one_process_per_node(nodes, lambda rank: shared | {"DMLC_TASK_ID": rank})


def _single_process(name: str) -> Layout:
    """Return the layout of a framework in which one process starts all the others."""
    return lambda n, _: [PodProcess(name, {"MASTER_PORT": str(ports.free(1)[0])}, tuple(range(n)))]


def tensorflow_layout(workers: int, servers: int) -> list[PodProcess]:
    """Return the workers and, if there are parameter servers, those and a chief."""
    roles = {"chief": min(servers, 1), "worker": workers, "ps": servers}
    tasks = [(role, index) for role, size in roles.items() for index in range(size)]
    cluster: dict[str, list[str]] = {}
    for (role, _), port in zip(tasks, ports.free(len(tasks)), strict=True):
        cluster.setdefault(role, []).append(f"{HOST}:{port}")

    def process(role: str, index: int) -> PodProcess:
        task = {"type": role, "index": index}
        config = {"cluster": cluster, "task": task, "environment": "cloud"}
        return PodProcess(
            role if role == "chief" else f"{role} {index}",
            {"TF_CONFIG": json.dumps(config)} if len(tasks) > 1 else {},
            (index,) if role == "worker" else (),
            is_leader=(role, index) == tasks[0],
        )

    return [process(*task) for task in tasks]


@dataclass(frozen=True)
class Framework:
    name: str
    layout: Layout | None = None  # None if it cannot run locally.
    image_role: str = ""  # The key of its default image in the site's `images`.
    is_per_device: bool = False  # It runs a process for each accelerator, and not one for the node.
    runs_recipes: bool = False
    launchers: tuple[str, ...] = ()  # Programs that the job starts itself, so a command must not.
    needs_exit_hook: bool = False  # See `contract.pod.exit_hook`.

    def check(self, *, procs_per_node: int, has_recipe: bool, program: str) -> None:
        """Refuse the arguments that this framework cannot run with."""
        if procs_per_node > 1 and not self.is_per_device:
            message = f"{self.name} runs one process per node."
            raise UsageError(message, fix="Remove procs_per_node.")
        if has_recipe and not self.runs_recipes:
            message = f"A recipe is a torch training, and cannot run under {self.name}."
            raise UsageError(message, fix="Use a TrainJob or a PyTorchJob.")
        if program.rpartition("/")[2] in self.launchers:
            message = f"command begins with {program}, which the job supplies."
            raise UsageError(message, fix="Give the program alone.")

    def check_devices(self, resources: Mapping[str, str], source: str) -> None:
        """Refuse devices that would sit idle in a job that does not set `procs_per_node`.

        `source` names the argument or the runtime that asks for the resources.
        """
        total = accelerators.count(resources)
        whole = {name: amount for name, amount in resources.items() if accelerators.is_whole(name)}
        listed = " and ".join(f"{amount} of {name}" for name, amount in whole.items())
        if total > 1 and any(map(accelerators.is_mig, whole)):
            raise UsageError(
                f"{source} gives a node {listed}. A process sees only one MIG slice and "
                "NCCL cannot join slices, so the others would be idle.",
                fix="Ask for one larger slice or for whole GPUs. If your program assigns the "
                "slices itself, set procs_per_node.",
            )
        if len({name.partition("/")[0] for name in whole if int(whole[name])}) > 1:
            raise UsageError(
                f"{source} gives a node {listed}. A framework drives one vendor's accelerators, so "
                "the others would be idle.",
                fix='Ask for one kind; "gpu" means nvidia.com/gpu. If your program assigns the '
                "devices itself, set procs_per_node.",
            )
        if total or not self.is_per_device:
            return
        for name, amount in resources.items():
            if accelerators.is_unknown(name) and (quantities.read(amount) or 0) > 1:
                raise UsageError(
                    f"{source} gives a node {amount} of {name}, and it is not known whether each "
                    "needs a process.",
                    fix=f"Set procs_per_node to {amount} if each does, and otherwise to 1.",
                )


TORCH = Framework(
    "torch", _torch_layout, "runtime", is_per_device=True, runs_recipes=True, needs_exit_hook=True
)
MPI = Framework(
    "mpi",
    _single_process("launcher"),
    "mpi",
    is_per_device=True,
    runs_recipes=True,
    launchers=("mpirun", "mpiexec", "horovodrun"),
)
JAX = Framework("jax", _jax_layout, "jax")
XGBOOST = Framework("xgboost", _xgboost_layout, "xgboost", is_per_device=True)
TENSORFLOW = Framework("tensorflow", lambda nodes, _: tensorflow_layout(nodes, 0), "tensorflow")
RAY = Framework("ray", _single_process("driver"), "ray")
ALL = [TORCH, MPI, JAX, XGBOOST, TENSORFLOW, RAY]
# The values of `framework=`. Each is also the key in a Trainer runtime's `mlPolicy`.
OF_RUNTIMES = tuple(each.name for each in (TORCH, MPI, JAX, XGBOOST))


def get(name: str) -> Framework:
    """Return the framework of that name. A user's own runtime may have one that is not listed."""
    return next((each for each in ALL if each.name == name), Framework(name))


def check_oversubscription(procs: int | None, resources: Mapping[str, str]) -> Finding | None:
    """Return a warning if a node has more processes than accelerators."""
    total = accelerators.count(resources)
    if not procs or not 0 < total < procs:
        return None
    return Finding(
        Level.WARNING,
        f"procs_per_node is {procs}, and a node has {count(total, 'accelerator')}. NCCL refuses "
        "two processes on one GPU.",
        "Remove procs_per_node, unless your program shares the devices itself.",
    )

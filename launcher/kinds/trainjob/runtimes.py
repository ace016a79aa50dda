"""Reads a Trainer runtime, and finds the faults that make every job on it hang or fail."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.finding import Where
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig

API_VERSION = "trainer.kubeflow.org/v1alpha1"
TRAINJOBS = Resource(API_VERSION, "trainjobs")
NAMESPACED, CLUSTER_WIDE = "TrainingRuntime", "ClusterTrainingRuntime"
# We search in this order. Trainer itself does not fall back from one kind to the other.
KINDS = {
    NAMESPACED: Resource(API_VERSION, "trainingruntimes"),
    CLUSTER_WIDE: Resource(API_VERSION, "clustertrainingruntimes", namespaced=False),
}
CONTAINER = "node"  # This is also the name of the replicated job that trains.
LAUNCHER = "launcher"  # Under MPI this job runs the command, and `node` holds the workers.
ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
FRAMEWORK_LABEL = "trainer.kubeflow.org/framework"
_JOBS = ("spec", "template", "spec", "replicatedJobs")
_STEPS = ("trainer", "dataset-initializer", "model-initializer")
# These values of FRAMEWORK_LABEL are not torch. Trainer ships a VALUE-distributed for each.
_LABELS = {"mpi": "mpi", "deepspeed": "mpi", "mlx": "mpi", "jax": "jax", "xgboost": "xgboost"}
_LABELS |= {"flux": "flux"}  # Only a manifest can run on it.
_SHIPPED = {f"{label}-distributed": name for label, name in _LABELS.items()}


def jobs(runtime: Object) -> dict[str, Object]:
    """Return the Job template of each of the runtime's replicated jobs, by name."""
    return {job["name"]: job.get("template") or {} for job in dig(runtime, *_JOBS)}


def node_template(runtime: Object, job: str = CONTAINER) -> Object:
    template: Object = dig(jobs(runtime), job, "spec", "template")
    return template


def node_container(runtime: Object, job: str = CONTAINER) -> Object:
    containers = dig(node_template(runtime, job), "spec").get("containers") or []
    return next((container for container in containers if container["name"] == CONTAINER), {})


def ml_policy(runtime: Object) -> str:
    return next((key for key in dig(runtime, "spec", "mlPolicy") if key != "numNodes"), "")


def framework(runtime: Object) -> str:
    """Return the framework that the runtime's `mlPolicy`, or else its label, states."""
    label = dig(runtime, "metadata", "labels").get(FRAMEWORK_LABEL, "")
    return ml_policy(runtime) or _LABELS.get(label, "")


def assumed_framework(name: str) -> str:
    """Return the framework of the runtime that Trainer ships under this name, or else torch."""
    return _SHIPPED.get(name, frameworks.TORCH.name)


def is_doubtful(name: str) -> bool:
    """Return whether a word in a runtime's name makes it unsafe to assume torch."""
    return name not in _SHIPPED and bool(_LABELS.keys() & set(re.split(r"[-.]", name)))


def gang_policy(runtime: Object) -> str:
    return str(next(iter(dig(runtime, "spec", "podGroupPolicy")), ""))


@dataclass(frozen=True)
class Fault:
    where: Where
    message: str
    fix: str


def faults(runtime: Object) -> Iterator[Fault]:
    """Yield the faults in a runtime's structure. Trainer admits most of them."""
    replicated, policy = jobs(runtime), ml_policy(runtime)
    expected = LAUNCHER if policy == frameworks.MPI.name else CONTAINER
    steps = {name: dig(job, "metadata", "labels").get(ANCESTOR) for name, job in replicated.items()}
    labelled = [name for name in replicated if steps[name] == "trainer"]
    others = [name for name in replicated if not name.endswith("initializer")]
    trainers = labelled or ([expected] if expected in replicated else others[:1])
    if not trainers:
        yield Fault(_JOBS, "The runtime has no job that trains.", f"Add one named {expected}.")
    for index, job in enumerate(dig(runtime, *_JOBS)):
        name, where = job["name"], (*_JOBS, index)
        if name in trainers and name != expected and policy:
            message = f"The trainer's job is {name}, and Trainer's addresses assume {expected}."
            yield Fault((*where, "name"), message, f"Write name: {expected}.")
        elif not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
            message = f"JobSet refuses the job name {name}, so a TrainJob would wait for ever."
            yield Fault((*where, "name"), message, "Use lower-case letters and dashes.")
        if job.get("replicas", 1) != 1 and steps[name] in _STEPS:
            message = f"Trainer refuses {job['replicas']} replicas of the job {name}."
            yield Fault((*where, "replicas"), message, "Write 1, and use numNodes.")
        if name in trainers and not labelled:
            message = f"No job has the label {ANCESTOR}: trainer, so Trainer ignores the command."
            yield Fault((*where, "template", "metadata", "labels"), message, "Add that label.")
        if name in trainers and not node_container(runtime, name):
            at = (*where, "template", "spec", "template", "spec", "containers", 0, "name")
            message = f"The trainer's container must be named {CONTAINER}, or Trainer ignores it."
            yield Fault(at, message, f"Write name: {CONTAINER}.")


def problems(runtime: Object, wanted: str = "") -> list[str]:
    """Return sentences that say why our jobs of the `wanted` framework cannot use the runtime."""
    found, policy = [fault.message for fault in faults(runtime)], ml_policy(runtime)
    is_supported = policy in frameworks.OF_RUNTIMES
    wanted = wanted or (policy if is_supported else frameworks.TORCH.name)
    if policy != wanted:
        hint = f' For its {policy}, set framework="{policy}".' if is_supported else ""
        found.append(f"It has no mlPolicy.{wanted}, so the nodes cannot find each other.{hint}")
    elif not found and not node_container(runtime):
        found.append(f"Its job {CONTAINER} has no container named {CONTAINER}.")
    return found

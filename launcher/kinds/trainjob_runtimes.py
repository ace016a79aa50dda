"""Trainer's runtimes: what they hold, and whether a job on it can work."""

import re
from collections.abc import Collection, Iterator

from kfp_trainjob.contract.catalog import RUNTIME_FRAMEWORKS
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.launcher.kinds.trainjob import CONTAINER, LAUNCHER
from kfp_trainjob.launcher.kinds.trainjob import runtime_jobs as jobs
from kfp_trainjob.launcher.kube.objects import BESIDE, Object, dig

NAMESPACED, CLUSTER_WIDE = "TrainingRuntime", "ClusterTrainingRuntime"
# In the order of the search. Trainer itself does not fall back from one kind to the other.
KINDS = {kind: BESIDE[kind] for kind in (NAMESPACED, CLUSTER_WIDE)}
ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"


def node_template(runtime: Object, job: str = CONTAINER) -> Object:
    template: Object = dig(jobs(runtime), job, "spec", "template")
    return template


def node_container(runtime: Object, job: str = CONTAINER) -> Object:
    containers = dig(node_template(runtime, job), "spec").get("containers") or []
    return next((container for container in containers if container["name"] == CONTAINER), {})


def framework(runtime: Object) -> str:
    return next((key for key in dig(runtime, "spec", "mlPolicy") if key != "numNodes"), "")


def gang_policy(runtime: Object) -> str:
    return str(next(iter(dig(runtime, "spec", "podGroupPolicy")), ""))


def may_be_restricted(runtime: Object) -> bool:
    """By the one field that Pod Security `restricted` needs on every container."""
    return dig(node_container(runtime), "securityContext").get("allowPrivilegeEscalation") is False


def check_patch(runtime: Object, pod: Object) -> None:
    """Trainer can only change the containers that the runtime has."""
    for kind in ("containers", "initContainers"):
        known = [each["name"] for each in dig(node_template(runtime), "spec").get(kind) or []]
        for given in pod.get(kind) or []:
            if given.get("name") not in known:
                raise UsageError(
                    f"patch names {given.get('name')!r} in {kind}, which the runtime lacks.",
                    fix=choices(given.get("name"), known),
                )


def faults(runtime: Object, initializers: Collection[str] = (), wanted: str = "") -> Iterator[str]:
    """What Trainer would admit, and the job would then hang or fail on."""
    replicated, policy = jobs(runtime), framework(runtime)
    wanted = wanted or (policy if policy in RUNTIME_FRAMEWORKS else "torch")
    expected = LAUNCHER if wanted == "mpi" else CONTAINER
    for name in replicated:
        if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
            yield f"its job name {name!r} is not a lower-case DNS label, so JobSet refuses it"
    trainers = [
        name
        for name, job in replicated.items()
        if dig(job, "metadata", "labels").get(ANCESTOR) == "trainer"
    ]
    if not trainers:
        yield f"no job has the label {ANCESTOR}: trainer, so Trainer ignores the job's command"
    if policy != wanted:
        other = f' (for its {policy}, set framework="{policy}")' * (policy in RUNTIME_FRAMEWORKS)
        yield f"it has no mlPolicy.{wanted}, so the nodes cannot find each other{other}"
    elif trainers and trainers != [expected]:
        yield f"its trainer job is {trainers[0]!r}, and Trainer's addresses assume {expected!r}"
    elif trainers and not node_container(runtime):
        yield f"its trainer job has no container named {CONTAINER!r}"
    for role in initializers:
        if f"{role}-initializer" not in replicated:
            yield f"it has no job {role}-initializer, which initializers needs"

"""Gives every accelerator of a node a process, or refuses the job."""

from collections.abc import Mapping
from dataclasses import replace

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util import quantities
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.launcher.kinds import trainjob_runtimes
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kube.objects import dig
from kfp_trainjob.launcher.preflight.finding import Finding, Level
from kfp_trainjob.launcher.request import PER_DEVICE, Request


def check(resources: Mapping[str, str], framework: str, source: str) -> None:
    """Check a job that has no `procs_per_node`. `source` is what asks for the resources."""
    total = accelerators.count(resources)
    whole = {name: amount for name, amount in resources.items() if accelerators.is_whole(name)}
    listed = " and ".join(f"{amount} of {name}" for name, amount in whole.items())
    if total > 1 and any(map(accelerators.is_mig, whole)):
        raise UsageError(
            f"{source} gives a node {listed}. A process sees only one MIG slice and "
            "NCCL cannot join slices, so the others would be idle.",
            fix="Ask for one larger slice or for whole GPUs. If your program assigns the slices "
            "itself, set procs_per_node.",
        )
    if len({name.partition("/")[0] for name in whole if int(whole[name])}) > 1:
        raise UsageError(
            f"{source} gives a node {listed}. A framework drives one vendor's accelerators, so "
            "the others would be idle.",
            fix='Ask for one kind; "gpu" means nvidia.com/gpu. If your program assigns the devices '
            "itself, set procs_per_node.",
        )
    if total or framework not in PER_DEVICE:
        return
    for name, amount in resources.items():
        if accelerators.is_unknown(name) and (quantities.read(amount) or 0) > 1:
            raise UsageError(
                f"{source} gives a node {amount} of {name}, and it is not known whether each "
                "needs a process.",
                fix=f"Set procs_per_node to {amount} if each does, and otherwise to 1.",
            )


def crowding(procs: int | None, resources: Mapping[str, str]) -> Finding | None:
    """Return a warning where a node has more processes than accelerators."""
    total = accelerators.count(resources)
    if not procs or not 0 < total < procs:
        return None
    return Finding(
        Level.WARNING,
        f"procs_per_node is {procs}, and a node has {count(total, 'accelerator')}. NCCL refuses "
        "two processes on one GPU.",
        "Remove procs_per_node, unless your program shares the devices itself.",
    )


def of_runtime(request: Request, facts: ClusterFacts, job: str = "node") -> dict[str, str]:
    """Return the devices that the pods of one of the runtime's jobs keep."""
    if request.resources and facts.schema.release < "v2.3":  # There the job's replace them all.
        return {}
    limits = dig(trainjob_runtimes.node_container(facts.runtime, job), "resources", "limits")
    return {name: str(amount) for name, amount in limits.items() if "/" in name and amount}


def with_runtime(request: Request, facts: ClusterFacts) -> Request:
    """Return the request with a process for each accelerator that its runtime adds."""
    if request.procs_per_node or not request.has_bootstrap or accelerators.count(request.resources):
        return request
    devices, framework = of_runtime(request, facts), request.spec.framework
    title = f"The runtime {request.placement.runtime}"
    check(devices, framework, title)
    total = accelerators.count(devices)
    if not total or framework not in PER_DEVICE:
        return request
    if dig(facts.runtime, "spec", "mlPolicy", "mpi").get("runLauncherAsNode"):
        own = accelerators.count(of_runtime(request, facts, "launcher"))
        if own != total:
            raise UsageError(
                f"{title} gives its workers {total} accelerators each, and its launcher {own}.",
                fix="Set gpu in resources_per_node, or procs_per_node.",
            )
    spec = replace(request.spec, resources={**devices, **request.spec.resources})
    return replace(request, procs_per_node=total, spec=spec)

"""Which settings go with which kind of job."""

from collections.abc import Mapping
from typing import Any

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.preflight import accelerator_use
from kfp_trainjob.launcher.request import PER_DEVICE, TORCHTUNE

_ONLY_FOR = {
    "runtime": "TrainJob",
    "framework": "TrainJob",
    "initializers": "TrainJob",
    "min_nodes": "PyTorchJob",
    "parameter_servers": "TFJob",
    "ray_cluster": "RayJob",
}
_WITH_A_MANIFEST = {"manifest", "params", "env", "secret_env", "model", "model_args", "queue"}
_WITH_A_MANIFEST |= {"priority", "labels", "annotations", "keep_job", "max_restarts", "timeout"}
_WITH_A_MANIFEST |= {"startup_timeout", "stall_timeout", "trial"}
_NOT_ON_A_RAY_CLUSTER = ("queue", "gang", "mounts", "secret_env", "resources_per_node")


def of(arguments: Mapping[str, Any], site: Site) -> tuple[Any, Any]:
    """The kind and the framework. A setting that only one kind has chooses that kind."""
    implied = [kind for name, kind in _ONLY_FOR.items() if arguments.get(name)]
    kind = arguments.get("kind") or next(iter(implied), None) or site.kind or "TrainJob"
    runtime = arguments.get("runtime") or site.runtime
    if LATER in (kind, runtime):
        return kind, LATER
    return kind, arguments.get("framework") or framework_of(kind, runtime)


def image(arguments: Mapping[str, Any], site: Site) -> Any:
    """Empty where the runtime or the RayCluster has one."""
    kind, framework = of(arguments, site)
    if arguments.get("image") or arguments.get("manifest") or arguments.get("ray_cluster"):
        return arguments.get("image") or ""
    command = arguments.get("command")
    is_ours = framework == "torch" and not (isinstance(command, list) and command[:1] == ["tune"])
    if is_ours or kind != "TrainJob":
        return site.images.get("runtime" if is_ours else framework, "")
    return ""


def check(arguments: Mapping[str, Any], site: Site, *, may_be_remote: bool = True) -> None:
    given = {name: value for name, value in arguments.items() if value is not LATER and value}
    if "manifest" in given:
        for name in sorted(given.keys() - _WITH_A_MANIFEST):
            if (name, given[name]) != ("num_nodes", 1):
                raise UsageError(
                    f"{name} does not go with manifest.", fix="Set it in the manifest."
                )
        return
    kind, framework = of(arguments, site)
    if LATER in (kind, framework):
        return
    for name, own in _ONLY_FOR.items():
        if name in given and kind != own:
            raise UsageError(
                f"{name} is for a {own}, and this is a {kind}.", fix="Remove one of them."
            )
    nodes = arguments.get("num_nodes", 1)
    if nodes is not LATER and given.get("min_nodes", 0) > nodes:
        raise validators.wrong(
            "min_nodes", given["min_nodes"], f"It can be no more than num_nodes, {nodes}."
        )
    if framework not in PER_DEVICE and given.get("procs_per_node", 1) > 1:
        raise UsageError(
            f"{framework} runs one process on each node.", fix="Remove procs_per_node."
        )
    if framework not in ("torch", "mpi") and "recipe" in given:
        raise UsageError(
            f"A recipe is a torch training, and cannot run under {framework}.",
            fix="Use a TrainJob or a PyTorchJob.",
        )
    resources = given.get("resources_per_node", {})
    if not arguments.get("procs_per_node") and LATER not in resources.values():
        accelerator_use.check(resources, framework, "resources_per_node")
    program = given.get("command", [""])[0]
    if (
        framework == "mpi"
        and program is not LATER
        and program.rpartition("/")[2] in ("mpirun", "mpiexec", "horovodrun")
    ):
        raise UsageError(
            f"command begins with {program}, which the job supplies.", fix="Give the program alone."
        )
    if given.get("command") == TORCHTUNE and not (kind == "TrainJob" and may_be_remote):
        raise UsageError("Only Trainer completes `tune run`.", fix="Add the recipe and --config.")
    for name in _NOT_ON_A_RAY_CLUSTER:
        if name in given and "ray_cluster" in given:
            raise UsageError(
                f"{name} cannot change a RayCluster that exists.", fix="Remove it, or ray_cluster."
            )

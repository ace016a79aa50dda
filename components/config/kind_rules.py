"""Which settings go with which kind of job."""

from collections.abc import Mapping
from typing import Any

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import frameworks, kinds
from kfp_trainjob.launcher.request import TORCHTUNE

_WITH_A_MANIFEST = {"manifest", "params", "env", "secret_env", "model", "model_args", "queue"}
_WITH_A_MANIFEST |= {"priority", "labels", "annotations", "keep_job", "max_restarts", "timeout"}
_WITH_A_MANIFEST |= {"startup_timeout", "stall_timeout", "trial"}


def of(arguments: Mapping[str, Any], site: Site) -> tuple[Any, Any]:
    """The kind and the framework. A setting that only one kind has chooses that kind."""
    implied = [kind for name, kind in kinds.owners().items() if arguments.get(name)]
    kind = arguments.get("kind") or next(iter(implied), None) or site.kind or kinds.DEFAULT.name
    runtime = arguments.get("runtime") or site.runtime
    if LATER in (kind, runtime):
        return kind, LATER
    return kind, arguments.get("framework") or kinds.get(kind).framework_for(runtime).name


def image(arguments: Mapping[str, Any], site: Site) -> Any:
    """Empty where the runtime or the RayCluster has one."""
    kind, framework = of(arguments, site)
    if arguments.get("image") or arguments.get("manifest") or arguments.get("ray_cluster"):
        return arguments.get("image") or ""
    command = arguments.get("command")
    if LATER in (kind, framework):
        return ""
    is_torchtune = isinstance(command, list) and command[:1] == TORCHTUNE[:1]
    role = kinds.get(kind).image_role(frameworks.get(framework), is_torchtune=is_torchtune)
    return site.images.get(role, "")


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
    for name, own in kinds.owners().items():
        if name in given and kind != own:
            raise UsageError(
                f"{name} is for a {own}, and this is a {kind}.", fix="Remove one of them."
            )
    nodes = arguments.get("num_nodes", 1)
    if nodes is not LATER and given.get("min_nodes", 0) > nodes:
        raise validators.wrong(
            "min_nodes", given["min_nodes"], f"It can be no more than num_nodes, {nodes}."
        )
    program = given.get("command", [""])[0]
    frameworks.get(framework).check(
        procs_per_node=given.get("procs_per_node", 1),
        has_recipe="recipe" in given,
        program="" if program is LATER else program,
    )
    resources = given.get("resources_per_node", {})
    if not arguments.get("procs_per_node") and LATER not in resources.values():
        frameworks.get(framework).check_devices(resources, "resources_per_node")
    adapter = kinds.get(kind)
    if given.get("command") == TORCHTUNE and not (adapter.completes_torchtune and may_be_remote):
        raise UsageError("Only Trainer completes `tune run`.", fix="Add the recipe and --config.")
    adapter.check_arguments(given)

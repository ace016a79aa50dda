"""Chooses the kind of job, and checks that the arguments of `train` go with it."""

from kfp_trainjob.components.config import fields, validators
from kfp_trainjob.components.config.arguments.train import TrainArguments
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.preflight import accelerator_use
from kfp_trainjob.launcher.request import PER_DEVICE, TORCHTUNE

_MPI_LAUNCHERS = ("mpirun", "mpiexec", "horovodrun")


def of(arguments: TrainArguments, site: Site) -> tuple[str, str]:
    """Return the kind and the framework. An argument that only one kind takes chooses that kind."""
    rules = fields.rules(type(arguments)).items()
    implied = (rule.kinds[0] for name, rule in rules if rule.kinds and getattr(arguments, name))
    kind = arguments.kind or next(implied, "") or site.kind or "TrainJob"
    runtime = arguments.runtime or site.runtime
    if LATER in (kind, runtime):
        return kind, LATER
    return kind, arguments.framework or framework_of(kind, runtime)


def image(arguments: TrainArguments, site: Site) -> str:
    """Return the job's image, or an empty string where the runtime or the cluster has one."""
    kind, framework = of(arguments, site)
    if arguments.image or arguments.manifest or arguments.ray_cluster:
        return arguments.image
    command = arguments.command
    is_ours = framework == "torch" and not (isinstance(command, list) and command[:1] == ["tune"])
    if is_ours or kind != "TrainJob":
        return site.images.get("runtime" if is_ours else framework, "")
    return ""


def check(arguments: TrainArguments, site: Site, *, may_be_remote: bool = True) -> None:
    rules = fields.rules(type(arguments))
    known = arguments.without(*(k for k, v in arguments.as_dict().items() if v is LATER))
    given = [k for k, value in known.as_dict().items() if value and value != rules[k].default]
    if known.manifest:
        if refused := [name for name in given if not rules[name].with_manifest]:
            raise UsageError(
                f"{min(refused)} does not go with manifest.", fix="Set it in the manifest."
            )
        return
    kind, framework = of(arguments, site)
    if LATER in (kind, framework):
        return
    for name in given:
        if (kinds := rules[name].kinds) and kind not in kinds:
            raise UsageError(
                f"{name} is for a {' or a '.join(kinds)}, and this is a {kind}.",
                fix="Remove one of them.",
            )
        if known.ray_cluster and rules[name].needs_own_pods:
            raise UsageError(
                f"{name} cannot change a RayCluster that exists.", fix="Remove it, or ray_cluster."
            )
    nodes = arguments.num_nodes
    if nodes is not LATER and known.min_nodes > nodes:
        fix = f"It can be no more than num_nodes, {nodes}."
        raise validators.wrong("min_nodes", known.min_nodes, fix)
    _check_framework(known, framework)
    if not arguments.procs_per_node and LATER not in known.resources_per_node.values():
        accelerator_use.check(known.resources_per_node, framework, "resources_per_node")
    if known.command == TORCHTUNE and not (kind == "TrainJob" and may_be_remote):
        raise UsageError("Only Trainer completes `tune run`.", fix="Add the recipe and --config.")


def _check_framework(known: TrainArguments, framework: str) -> None:
    if framework not in PER_DEVICE and (known.procs_per_node or 1) > 1:
        raise UsageError(
            f"{framework} runs one process on each node.", fix="Remove procs_per_node."
        )
    if framework not in ("torch", "mpi") and known.recipe:
        raise UsageError(
            f"A recipe is a torch training, and cannot run under {framework}.",
            fix="Use a TrainJob or a PyTorchJob.",
        )
    program = known.command[0] if known.command and known.command[0] is not LATER else ""
    if framework == "mpi" and program.rpartition("/")[2] in _MPI_LAUNCHERS:
        raise UsageError(
            f"command begins with {program}, which the job supplies.", fix="Give the program alone."
        )

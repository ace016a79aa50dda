"""Builds the spec of a TrainJob whose pods run our bootstrap, or torchtune."""

from collections.abc import Callable, Mapping

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.trainjob import overrides, runtimes
from kfp_trainjob.launcher.kinds.trainjob.overrides import GRACE, KUBERNETES_GRACE_SECONDS, Layer
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER, LAUNCHER
from kfp_trainjob.launcher.kinds.trainjob.schemas import Schema
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.request import GRACE_SECONDS, Request

_TORCHTUNE_OUTPUT = "/workspace/output"
_OMITTED = ("args", "command", "env", "value", "readOnly", "subPath", "volumes", "volumeMounts")
_FREE_FORM = ("labels", "annotations", "nodeSelector")


def build(request: Request, name: str, facts: ClusterFacts, schema: Schema) -> Object:
    placement, grace = request.placement, request.grace_period
    own = dig(runtimes.node_template(facts.runtime), "spec").get(GRACE)
    may_be_queued = facts.has_kueue or facts.is_queued(request)
    if not grace and own is None and GRACE in schema.pod_fields and not may_be_queued:
        grace = GRACE_SECONDS
    layers = _layers(request, name, facts, schema, 0 if grace == own else grace)
    _keep_tolerations(layers[0], facts.runtime)
    if facts.is_queued(request):
        layers = [without_grace(layer) for layer in layers]
    default = KUBERNETES_GRACE_SECONDS if own is None else own
    grace = layers[0][CONTAINER]["spec"].get(GRACE, default)
    reference = {"apiGroup": runtimes.TRAINJOBS.group, **runtime_reference(request, facts)}
    spec: Object = {"runtimeRef": reference, "trainer": _trainer(request, grace, facts.runtime)}
    if placement.initializers:
        spec["initializer"] = {k: _initializer(v) for k, v in placement.initializers.items()}
    # The JobSet gets our annotations too, because Volcano reads its queue there.
    return spec | overrides.write(schema, layers, job_labels.of_children(request), "patch")


def runtime_reference(request: Request, facts: ClusterFacts) -> Object:
    return {"kind": facts.runtime_kind or runtimes.CLUSTER_WIDE, "name": request.placement.runtime}


def without_empties(fields: Object) -> Object:
    """Drop the empty fields that Kueue drops on a write, which Trainer would refuse as a change."""
    kept = {key: item for key, item in fields.items() if key not in _OMITTED or item}
    return {k: v if k in _FREE_FORM else _inside(v, without_empties) for k, v in kept.items()}


def without_grace(fields: Object) -> Object:
    """Drop the grace period. Kueue up to v0.19 removes it on admission, which JobSet refuses."""
    return {key: _inside(item, without_grace) for key, item in fields.items() if key != GRACE}


def _inside(value: object, clean: Callable[[Object], Object]) -> object:
    """Apply `clean` to a value that is a dict, or to the dicts in a list."""
    if isinstance(value, list):
        return [_inside(item, clean) for item in value]
    return clean(value) if isinstance(value, dict) else value


def _keep_tolerations(layer: Layer, runtime: Object) -> None:
    """Repeat the runtime's tolerations, because the job's list replaces the runtime's."""
    for job, changes in layer.items():
        theirs = dig(runtimes.node_template(runtime, job), "spec").get("tolerations", [])
        if ours := changes["spec"].get("tolerations"):
            both = [*theirs, *(each for each in ours if each not in theirs)]
            layer[job] = {**changes, "spec": {**changes["spec"], "tolerations": both}}


def _trainer(request: Request, grace: int, runtime: Object) -> Object:
    # A runtime that cannot be read may have GPUs.
    gpu_sources = [runtime.get("spec", "gpu"), request.resources]
    trainer: Object = {
        "command": pod_template.COMMAND,
        # Without its own args, a new command would keep the runtime's.
        "args": [request.spec.mode, env.JOB_MOUNT],
        "env": pod_template.variables(request, grace, gpu_sources),
        "numNodes": request.num_nodes,
        # By default, Trainer would start four processes for `cpu: 4`.
        "numProcPerNode": request.procs,
    }
    if not request.has_bootstrap:
        trainer["command"] = request.spec.command
        trainer["args"] = list(map(pod_template.literal, request.spec.args))
        trainer["env"] = pod_template.output(request, _TORCHTUNE_OUTPUT).variables
        if not request.resources and not request.procs_per_node:
            del trainer["numProcPerNode"]  # Trainer then counts the runtime's GPUs.
    if request.spec.image:
        trainer["image"] = request.spec.image
    if request.resources:
        trainer["resourcesPerNode"] = pod_template.requests_and_limits(request.resources)
    return trainer


def _initializer(given: Mapping[str, object]) -> Object:
    fields: Object = {"storageUri": pod_template.literal(str(given["uri"]))}
    if given.get("secret"):
        fields["secretRef"] = {"name": given["secret"]}
    if values := dig(given, "env"):
        fields["env"] = [{"name": k, "value": pod_template.literal(v)} for k, v in values.items()]
    return fields


def _needs_group(request: Request, facts: ClusterFacts) -> bool:
    """Return whether the site has a group, and neither OpenShift nor the runtime sets one."""
    templates = (runtimes.node_template(facts.runtime, job) for job in (CONTAINER, LAUNCHER))
    fields = {field for each in templates for field in dig(each, "spec", "securityContext")}
    is_set = facts.assigns_fs_group or fields & {"fsGroup", "supplementalGroups"}
    return request.placement.group is not None and not is_set


def _layers(
    request: Request, name: str, facts: ClusterFacts, schema: Schema, grace: int
) -> list[Layer]:
    is_mpi = request.framework is frameworks.MPI
    shared: Object = {"spec": pod_template.scheduling(request)}
    if schema.has_pod_metadata:
        shared["metadata"] = job_labels.of_pods(request, name)
    volumes, mounts = pod_template.volumes(request, name)
    if not request.has_bootstrap:  # Trainer does not let a job choose torchtune's output_dir.
        target = pod_template.output(request, _TORCHTUNE_OUTPUT).mount
        storage = request.mounts[0].path
        mounts = [each | target if each["mountPath"] == storage else each for each in mounts]
    # A layer's mounts are keyed by volume, so a second mount of a volume needs a second layer.
    rounds: list[dict[str, Object]] = []
    for mount in mounts:
        if all(mount["name"] in taken for taken in rounds):
            rounds.append({})
        next(taken for taken in rounds if mount["name"] not in taken)[mount["name"]] = mount
    first, *others = (
        {"spec": {"containers": [{"name": CONTAINER, "volumeMounts": list(taken.values())}]}}
        for taken in rounds
    )
    if others and schema.override == "podSpecOverrides":
        raise overrides.unsupported(schema, "mount one PVC twice (mounts, with the storage)")

    node = merge(merge(shared, first), {"spec": {"volumes": volumes, GRACE: grace or None}})
    if _needs_group(request, facts) and "securityContext" in schema.pod_fields:
        context = pod_template.group_context(request.placement.group, uses_ssh=is_mpi)
        node["spec"]["securityContext"] = context
    node = merge(node, dig(request.placement.patch, "pod"))
    if overrides.sets_trainer_env(node):
        raise UsageError(
            f"patch sets env on the container {CONTAINER!r}, which Trainer refuses.",
            fix="Use env or secret_env, or patch spec.trainer.env.",
        )
    jobs = [CONTAINER, LAUNCHER] if is_mpi else [CONTAINER]
    # Trainer runs all of a runtime's jobs, whether or not `initializers` names them.
    helpers = {f"{role}-initializer": shared for role in request.placement.initializers}
    for job, theirs in runtimes.jobs(facts.runtime).items():
        if job not in jobs:
            helpers[job] = merge(shared, overrides.tied_to_lease(name, theirs))
    return [dict.fromkeys(jobs, node) | helpers, *(dict.fromkeys(jobs, other) for other in others)]

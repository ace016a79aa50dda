"""Kubeflow Trainer's TrainJob: its manifest, its state and its pods."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kinds import metadata
from kfp_trainjob.launcher.kinds import pod as template
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.schema import Schema
from kfp_trainjob.launcher.objects import Object, Resource, condition, dig, holds
from kfp_trainjob.launcher.pods import Pod
from kfp_trainjob.launcher.request import GRACE_SECONDS, Request
from kfp_trainjob.launcher.state import Phase, Reason, State

KIND = "TrainJob"
JOBS = Resource("trainer.kubeflow.org/v1alpha1", "trainjobs")
CONTAINER = "node"  # Also the name of the trainer's replicated job.
_JOBSET = "jobset.sigs.k8s.io"
ANY_POD = f"{_JOBSET}/jobset-name"
_GRACE, _KUBERNETES_GRACE_SECONDS = "terminationGracePeriodSeconds", 30
_SETTINGS = {
    "imagePullSecrets": "imagePullSecrets (pull_secrets)",
    "affinity": "affinity",
    _GRACE: f"{_GRACE} (grace_period)",
}

# One change to pods: the template to lay over each of the runtime's jobs, by name.
_Layer = dict[str, Object]


def manifest(
    request: Request, name: str, schema: Schema, runtime_kind: str, runtime_grace: int | None = None
) -> Object:
    placement = request.placement
    grace = request.grace_period
    if not grace and runtime_grace is None and _GRACE in schema.pod_fields:
        grace = GRACE_SECONDS
    layers = _layers(request, name, schema, grace)
    stock = _KUBERNETES_GRACE_SECONDS if runtime_grace is None else runtime_grace
    grace = layers[0][CONTAINER]["spec"].get(_GRACE, stock)
    spec: Object = {
        "runtimeRef": {"apiGroup": JOBS.group, "kind": runtime_kind, "name": placement.runtime},
        "trainer": _trainer(request, grace),
    }
    if placement.initializers:
        spec["initializer"] = {k: _initializer(v) for k, v in placement.initializers.items()}
    for_jobset = metadata.of_children(request)  # Volcano reads its queue there.
    if schema.override == "runtimePatches":
        patches = [_as_patch(index, layer) for index, layer in enumerate(layers)]
        patches[0]["trainingRuntimeSpec"]["template"]["metadata"] = for_jobset
        spec["runtimePatches"] = patches
    else:
        spec |= {**for_jobset, schema.override: list(_as_overrides(schema, layers))}
    ours = metadata.of_job(request, name)
    job = {"apiVersion": JOBS.api_version, "kind": KIND, "metadata": ours, "spec": spec}
    patched: Object = merge(job, {k: v for k, v in placement.patch.items() if k != "pod"})
    # Whatever the patch did, the step has to find its job again.
    found_by = {"name": name, "labels": {metadata.KEY: request.key}}
    return {**patched, "metadata": merge(patched.get("metadata"), found_by)}


def _trainer(request: Request, grace: int) -> Object:
    trainer: Object = {
        "command": template.COMMAND,
        # Set even so: a new command would otherwise keep the runtime's arguments.
        "args": ["torchrun", env.JOB_MOUNT],
        "env": template.variables(request, grace),
        "numNodes": request.num_nodes,
        # Left to Trainer, `cpu: 4` would start four processes.
        "numProcPerNode": request.procs,
    }
    if request.spec.image:
        trainer["image"] = request.spec.image
    if resources := dict(request.resources):
        trainer["resourcesPerNode"] = {"requests": resources, "limits": dict(resources)}
    return trainer


def _initializer(given: Mapping[str, Any]) -> Object:
    fields: Object = {"storageUri": template.literal(given["uri"])}
    if given.get("secret"):
        fields["secretRef"] = {"name": given["secret"]}
    if variables := given.get("env"):
        fields["env"] = [{"name": k, "value": template.literal(v)} for k, v in variables.items()]
    return fields


def _layers(request: Request, name: str, schema: Schema, grace: int) -> list[_Layer]:
    shared: Object = {"spec": template.scheduling(request)}
    if schema.has_pod_metadata:
        shared["metadata"] = metadata.of_pods(request)
    volumes, mounts = template.volumes(request, name)
    # The mounts of one change are keyed by volume, so a second mount of it needs a second change.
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
        raise _refused(schema, "mount one claim twice (mounts, with the storage)")

    node = merge(merge(shared, first), {"spec": {"volumes": volumes, _GRACE: grace or None}})
    node = merge(node, request.placement.patch.get("pod") or {})
    if unknown := sorted(node["spec"].keys() - schema.pod_fields):
        named = (_SETTINGS.get(field, f"{field} (patch)") for field in unknown)
        raise _refused(schema, f"set {' or '.join(named)} on a job's pods")
    if "metadata" in node and not schema.has_pod_metadata:
        raise _refused(schema, "set labels or annotations (patch) on a job's pods")
    if any(c.get("name") == CONTAINER and c.get("env") for c in node["spec"].get("containers", [])):
        raise UsageError(
            f"patch sets env on the container {CONTAINER!r}, which Trainer refuses.",
            fix="Use env or secret_env, or patch spec.trainer.env.",
        )
    helpers = {f"{role}-initializer": shared for role in request.placement.initializers}
    return [{CONTAINER: node, **helpers}, *({CONTAINER: other} for other in others)]


def _refused(schema: Schema, what: str) -> UsageError:
    return UsageError(
        f"Trainer {schema.release} cannot {what}.",
        fix="Remove that setting and put it in a runtime of your own.",
    )


def not_installed() -> UsageError:
    return UsageError(
        "This cluster does not have Kubeflow Trainer v2.",
        fix="Install it, or switch to a context that has it.",
    )


def _as_patch(index: int, layer: _Layer) -> Object:
    jobs = [{"name": job, "template": {"spec": {"template": pod}}} for job, pod in layer.items()]
    return {
        "manager": f"kfp-trainjob/launcher{f'-{index}' if index else ''}",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}},
    }


def _as_overrides(schema: Schema, layers: Sequence[_Layer]) -> Iterator[Object]:
    for layer in layers:
        for job, changes in layer.items():
            fields = changes if schema.has_pod_metadata else changes["spec"]
            yield {"targetJobs": [{"name": job}], **fields}


def ending(job: Object) -> State | None:
    """None while it has not ended. A healthy TrainJob has no condition at all."""
    if holds(job, "Failed"):
        failed = condition(job, "Failed")
        seen = f"{failed.get('reason')}: {failed.get('message')}"
        if failed.get("reason") == "DeadlineExceeded":
            fix = "Raise it, or use timeout, which leaves out the time in a queue."
            return State(Phase.FAILED, Reason("it passed its activeDeadlineSeconds", seen, fix))
        fix = "Look at its events with kubectl. keep_job=True keeps it for that."
        return State(
            Phase.FAILED, Reason("Trainer reports it failed, and no pod says why", seen, fix)
        )
    return State(Phase.SUCCEEDED) if holds(job, "Complete") else None


def is_suspended(job: Object) -> bool:
    return bool(job["spec"].get("suspend"))


def nodes(job: Object) -> int:
    return int(dig(job, "spec", "trainer").get("numNodes", 1))


def pod_selector(names: Sequence[str]) -> str:
    return f"{ANY_POD} in ({','.join(names)})"


def job_of(body: Object) -> str:
    return str(body["metadata"]["labels"][ANY_POD])


def pod(body: Object) -> Pod:
    role = dig(body, "metadata", "labels").get(f"{_JOBSET}/replicatedjob-name", CONTAINER)
    index = dig(body, "metadata", "annotations").get("batch.kubernetes.io/job-completion-index", 0)
    names = [container["name"] for container in body["spec"]["containers"]]
    main = next((name for name in (role, CONTAINER) if name in names), names[0])
    return Pod(body, int(index), main, helper="" if role == CONTAINER else role)

"""Kubeflow Trainer's TrainJob. Four schemas, with three ways to change a pod, share one version."""

from dataclasses import dataclass
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kinds import pod
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.run import Phase, State

Object = dict[str, Any]

API_VERSION = "trainer.kubeflow.org/v1alpha1"
PLURAL = "trainjobs"
CONTAINER = "node"  # Also the name of the trainer's replicated job.
_MANAGER = "kfp-trainjob/launcher"
_PATCH_PATH = (
    "trainingRuntimeSpec",
    "template",
    "spec",
    "replicatedJobs",
    "template",
    "spec",
    "template",
)


@dataclass(frozen=True)
class Schema:
    release: str
    override: str  # The field that changes pods.
    pod_fields: frozenset[str]


def read_schema(document: Object) -> Schema:
    """From the group's OpenAPI document, which every account may read."""
    schemas = document["components"]["schemas"]
    spec = next(schemas[name] for name in schemas if name.endswith(".TrainJob"))["properties"][
        "spec"
    ]

    def fields(*path: str) -> frozenset[str]:
        node = spec
        for name in path:
            node = node.get("properties", {}).get(name, {})
            node = node.get("items", node)
        return frozenset(node.get("properties", {}))

    if patched := fields("runtimePatches", *_PATCH_PATH, "spec"):
        release = "v2.3" if "terminationGracePeriodSeconds" in patched else "v2.2"
        return Schema(release, "runtimePatches", patched)
    if overridden := fields("podTemplateOverrides", "spec"):
        return Schema("v2.1", "podTemplateOverrides", overridden)
    if overridden := fields("podSpecOverrides"):
        return Schema("v2.0", "podSpecOverrides", overridden)
    raise UsageError(
        "This cluster's TrainJob has no known way to mount volumes.",
        fix="Use Trainer v2.0 to v2.3, or upgrade kfp-trainjob.",
    )


def manifest(request: Request, metadata: Object, schema: Schema, runtime_kind: str) -> Object:
    trainer = {
        "command": pod.COMMAND,
        # Set even so: a new command would otherwise keep the runtime's arguments.
        "args": ["torchrun", env.JOB_MOUNT],
        "env": pod.variables(request),
        "numNodes": request.num_nodes,
        # Left to Trainer, `cpu: 4` would start four processes.
        "numProcPerNode": request.procs,
    }
    if request.spec.image:
        trainer["image"] = request.spec.image
    if resources := dict(request.resources):
        trainer["resourcesPerNode"] = {"requests": resources, "limits": dict(resources)}
    runtime = {
        "apiGroup": "trainer.kubeflow.org",
        "kind": runtime_kind,
        "name": request.placement.runtime,
    }
    changes = pod.spec(request, metadata["name"], CONTAINER)
    if unknown := sorted(changes.keys() - schema.pod_fields):
        raise UsageError(
            f"Trainer {schema.release} cannot set {' or '.join(unknown)} on a job's pods.",
            fix="Remove that setting and put it in the runtime, or upgrade Trainer.",
        )
    spec = {
        "runtimeRef": runtime,
        "trainer": trainer,
        schema.override: [_override(schema, changes)],
    }
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": metadata, "spec": spec}


def _override(schema: Schema, changes: Object) -> Object:
    target = {"targetJobs": [{"name": CONTAINER}]}
    if schema.override == "podSpecOverrides":
        return {**target, **changes}
    if schema.override == "podTemplateOverrides":
        return {**target, "spec": changes}
    job = {"name": CONTAINER, "template": {"spec": {"template": {"spec": changes}}}}
    return {
        "manager": _MANAGER,
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}},
    }


def state(job: Object) -> State:
    # A healthy TrainJob has no condition at all.
    conditions = job.get("status", {}).get("conditions", [])
    held = {c["type"]: c for c in conditions if c["status"] == "True"}
    if failed := held.get("Failed"):
        return State(Phase.FAILED, f"{failed.get('reason')}: {failed.get('message')}")
    if "Complete" in held:
        return State(Phase.SUCCEEDED)
    return State(Phase.ACTIVE, "the job is suspended." if job["spec"].get("suspend") else "")


def pod_selector(name: str) -> str:
    return f"jobset.sigs.k8s.io/jobset-name={name}"


def node_of(pod_body: Object) -> int:
    annotations = pod_body["metadata"].get("annotations", {})
    return int(annotations.get("batch.kubernetes.io/job-completion-index", 0))

"""Reads and writes changes to a TrainJob's pods, in the three forms of Trainer's releases."""

from collections.abc import Sequence

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER
from kfp_trainjob.launcher.kinds.trainjob.schemas import Schema
from kfp_trainjob.launcher.kube.objects import Object, dig, main_container

FIELDS = ("podSpecOverrides", "podTemplateOverrides", "runtimePatches")
GRACE = "terminationGracePeriodSeconds"
KUBERNETES_GRACE_SECONDS = 30
_SETTINGS = {"imagePullSecrets": "pull_secrets", GRACE: "grace_period", "affinity": "affinity"}

# A layer maps the names of the runtime's jobs to the pod templates to merge over them.
Layer = dict[str, Object]


def read(spec: Object) -> tuple[list[Layer], Object]:
    """Return the layers, in whichever form they are written, and the metadata for the JobSet."""
    layers: list[Layer] = []
    for_jobset = {part: spec[part] for part in ("labels", "annotations") if spec.get(part)}
    for field in FIELDS[:2]:
        for entry in spec.get(field) or []:
            changes = {key: value for key, value in entry.items() if key != "targetJobs"}
            changes = {"spec": changes} if field == FIELDS[0] else changes
            layers.append({job["name"]: changes for job in entry["targetJobs"]})
    for patch in spec.get(FIELDS[2]) or []:
        jobset = dig(patch, "trainingRuntimeSpec", "template")
        for_jobset = merge(for_jobset, dig(jobset, "metadata"))
        jobs = dig(jobset, "spec").get("replicatedJobs") or []
        layers.append({job["name"]: dig(job, "template", "spec", "template") for job in jobs})
    return [layer for layer in layers if layer], for_jobset


def write(schema: Schema, layers: Sequence[Layer], for_jobset: Object, source: str) -> Object:
    """Return fields for a TrainJob's spec. An error names `source` as what the user must change."""
    for changes in (changes for layer in layers for changes in layer.values()):
        if unknown := sorted(dig(changes, "spec").keys() - schema.pod_fields):
            named = (f"{field} (from {_SETTINGS.get(field, source)})" for field in unknown)
            raise unsupported(schema, f"set {' or '.join(named)} on a job's pods")
        if changes.get("metadata") and not schema.has_pod_metadata:
            raise unsupported(schema, f"set labels or annotations ({source}) on a job's pods")
    if schema.override == "runtimePatches":
        patches = [_as_patch(index, layer) for index, layer in enumerate(layers)]
        patches[0]["trainingRuntimeSpec"]["template"]["metadata"] = for_jobset
        return {"runtimePatches": patches}
    return {**for_jobset, schema.override: _as_overrides(schema, layers)}


def sets_trainer_env(changes: Object) -> bool:
    """Return whether the changes set `env` on the trainer's container, which Trainer refuses."""
    containers = dig(changes, "spec").get("containers", [])
    return any(each.get("name") == CONTAINER and each.get("env") for each in containers)


def tied_to_lease(name: str, job_template: Object) -> Object:
    """Return the changes that keep a pod from starting once the job's ConfigMap has gone.

    When a lease expires, Trainer recreates the JobSet for as long as the deletion takes.
    """
    container = main_container(dig(job_template, "spec", "template"), CONTAINER)
    mounts = [{"name": "kfp-trainjob-job", "mountPath": env.JOB_MOUNT}]
    volumes = [{"name": "kfp-trainjob-job", "configMap": {"name": name}}]
    containers = [{"name": container.get("name", CONTAINER), "volumeMounts": mounts}]
    return {"spec": {"volumes": volumes, "containers": containers}}


def unsupported(schema: Schema, what: str) -> UsageError:
    fix = "Remove that setting and put it in a runtime of your own."
    return UsageError(f"Trainer {schema.release} cannot {what}.", fix=fix)


def _as_patch(index: int, layer: Layer) -> Object:
    jobs = [{"name": job, "template": {"spec": {"template": pod}}} for job, pod in layer.items()]
    return {
        "manager": f"kfp-trainjob/launcher{f'-{index}' if index else ''}",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}},
    }


def _as_overrides(schema: Schema, layers: Sequence[Layer]) -> list[Object]:
    pairs = [pair for layer in layers for pair in layer.items()]
    if not schema.has_pod_metadata:  # v2.0 takes one override for each job, with only a pod's spec.
        joined: Layer = {}
        for job, changes in pairs:
            joined[job] = merge(joined.get(job), dig(changes, "spec"))
        pairs = list(joined.items())
    return [{"targetJobs": [{"name": job}], **fields} for job, fields in pairs]

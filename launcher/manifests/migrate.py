"""Carries a document that was written for one release of its operator to the one that is served."""

import copy
from typing import Any

import yaml

from kfp_trainjob.launcher.kinds import trainjob_overrides
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kinds.trainjob_schema import TrainJobSchema
from kfp_trainjob.launcher.kube.objects import Object, dig

# They stood directly under `spec` before Training Operator v1.3.
RUN_POLICY = (
    "cleanPodPolicy",
    "ttlSecondsAfterFinished",
    "activeDeadlineSeconds",
    "backoffLimit",
    "schedulingPolicy",
)
HAS_RUN_POLICY = ("PyTorchJob", "TFJob", "MPIJob")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def for_cluster(given: Object, kind: Kind | None, schema: TrainJobSchema) -> Object:
    """`kind` is the served form of the job's kind."""
    document = copy.deepcopy(given)
    # What `kubectl get -o yaml` adds is the old object's.
    document.pop("status", None)
    kept = ("name", "generateName", "labels", "annotations")
    document["metadata"] = {k: v for k, v in dig(document, "metadata").items() if k in kept}
    dig(document, "metadata", "annotations").pop(_LAST_APPLIED, None)
    spec, name = dig(document, "spec"), document["kind"]
    if name in HAS_RUN_POLICY:
        for field in spec.keys() & RUN_POLICY:
            spec.setdefault("runPolicy", {}).setdefault(field, spec.pop(field))
    if name == "MPIJob" and kind and kind.name == name:
        _to_version(document, kind.resource.api_version)
    if name == "TrainJob":
        _to_schema(spec, schema)
    if name.endswith("TrainingRuntime") and schema.override == "runtimePatches":
        dig(spec, "mlPolicy", "torch").pop("numProcPerNode", None)
    return document


def runtime_env(spec: Object) -> Any:
    return yaml.safe_load(spec.get("runtimeEnvYAML") or "{}") or {}


def _to_version(job: Object, api_version: str) -> None:
    if job["apiVersion"] != api_version:
        job["apiVersion"] = api_version
        # How the launcher reaches the workers is the operator's own affair.
        for field in ("mainContainer", "sshAuthMountPath", "launcherCreationPolicy"):
            job["spec"].pop(field, None)
        if job["spec"].get("mpiImplementation") == "OpenMPI":
            del job["spec"]["mpiImplementation"]


def _to_schema(spec: Object, schema: TrainJobSchema) -> None:
    is_new = schema.override == "runtimePatches"
    others = {*trainjob_overrides.FIELDS, *(("labels", "annotations") if is_new else ())} - {
        schema.override
    }
    if spec.keys() & others:
        layers, for_jobset = trainjob_overrides.read(spec)
        for field in {*others, schema.override}:
            spec.pop(field, None)
        spec |= trainjob_overrides.write(schema, layers or [{}], for_jobset, "manifest")
    procs = dig(spec, "trainer").get("numProcPerNode")
    if is_new and isinstance(procs, str):  # Leaving it out now means "auto".
        del spec["trainer"]["numProcPerNode"]
        spec["trainer"] |= {"numProcPerNode": int(procs)} if procs.isdecimal() else {}
    if not is_new and "activeDeadlineSeconds" in spec:
        raise trainjob_overrides.refused(
            schema, "take activeDeadlineSeconds, for which timeout can stand"
        )

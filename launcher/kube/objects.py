"""Kubernetes objects as plain JSON: their kinds, and the fields that all of them share."""

import calendar
import time
from dataclasses import dataclass
from typing import Any

Object = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if self.group else "/api/v1"


PODS = Resource("v1", "pods")
EVENTS = Resource("v1", "events")
CONFIG_MAPS = Resource("v1", "configmaps")
SECRETS = Resource("v1", "secrets")
CLAIMS = Resource("v1", "persistentvolumeclaims")
JOBS = Resource("batch/v1", "jobs")
_TRAINER = "trainer.kubeflow.org/v1alpha1"
# What a user's manifest may hold beside its job.
BESIDE = {
    "ConfigMap": CONFIG_MAPS,
    "PersistentVolumeClaim": CLAIMS,
    "TrainingRuntime": Resource(_TRAINER, "trainingruntimes"),
    "ClusterTrainingRuntime": Resource(_TRAINER, "clustertrainingruntimes", namespaced=False),
}


def timestamp(text: str) -> float:
    return calendar.timegm(time.strptime(text[:19], "%Y-%m-%dT%H:%M:%S"))


def condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((entry for entry in conditions if entry["type"] == kind), {})


def holds(item: Object, kind: str) -> bool:
    return condition(item, kind).get("status") == "True"


def is_deleting(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def owned_by(owner: Object, api_version: str, kind: str) -> list[Object]:
    # Not a controller, or Kueue would take a job for its owner's child and never queue it.
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": api_version, "kind": kind, **identity, "controller": False}]


def owner_uids(item: Object) -> set[str]:
    return {owner["uid"] for owner in item["metadata"].get("ownerReferences") or []}


def dig(item: Any, *path: str) -> Any:
    """The value at a path, or an empty dict."""
    for key in path:
        item = item.get(key) or {}
    return item

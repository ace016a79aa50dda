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
PVCS = Resource("v1", "persistentvolumeclaims")
JOBS = Resource("batch/v1", "jobs")


def timestamp(text: str) -> float:
    return calendar.timegm(time.strptime(text[:19], "%Y-%m-%dT%H:%M:%S"))


def condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((entry for entry in conditions if entry["type"] == kind), {})


def is_true(item: Object, kind: str) -> bool:
    return condition(item, kind).get("status") == "True"


def is_deleting(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def owned_by(owner: Object, api_version: str, kind: str) -> list[Object]:
    # With `controller`, Kueue would take the job for its owner's child and never queue it.
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": api_version, "kind": kind, **identity, "controller": False}]


def owner_uids(item: Object) -> set[str]:
    return {owner["uid"] for owner in item["metadata"].get("ownerReferences") or []}


def dig(item: object, *path: str) -> Any:
    """Return the value at a path of keys, or an empty dict."""
    found: Any = item
    for key in path:
        found = found.get(key) or {}
    return found


def main_container(template: Object, name: str = "") -> Object:
    """Return the container with that name, or else the first one."""
    containers: list[Object] = dig(template, "spec").get("containers") or [{}]
    return next((each for each in containers if each.get("name") == name), containers[0])

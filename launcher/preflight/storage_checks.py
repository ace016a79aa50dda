"""Checks that a job's pods can use its PVCs and its S3 storage."""

import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.objects import PVCS, SECRETS, Object, dig
from kfp_trainjob.launcher.request import Request


def check_pvcs(api: Api, request: Request) -> Iterator[Finding]:
    in_manifest = [each for each in request.documents if each["kind"] == "PersistentVolumeClaim"]
    for name in dict.fromkeys(mount.name for mount in request.mounts if mount.kind == "pvc"):
        planned = next((each for each in in_manifest if each["metadata"]["name"] == name), None)
        if pvc := api.get(PVCS, name) or planned:
            yield _check_access_modes(name, pvc, request)
        else:
            command = f"kfp-trainjob manifests pvc -n {api.namespace}"
            message = f"The PVC {name} does not exist in the namespace {api.namespace}."
            fix = f"Create it, or correct its name. `{command}` prints one."
            yield Finding(Level.ERROR, message, fix)


def _check_access_modes(name: str, pvc: Object, request: Request) -> Finding:
    modes = dig(pvc, "status").get("accessModes") or pvc["spec"]["accessModes"]
    title, storage = f"The PVC {name} is {' and '.join(modes)}", uris.parse(request.spec.folder)
    if modes == ["ReadOnlyMany"] and (storage.scheme, storage.host) == ("pvc", name):
        return Finding(Level.ERROR, f"{title}, and the job writes to it.", "Use another PVC.")
    is_shared = request.num_nodes > 1 and not kinds.get(request.kind).is_single_pod
    is_pinned = "kubernetes.io/hostname" in request.placement.node_selector
    allows_many = {"ReadWriteMany", "ReadOnlyMany"} & set(modes)
    if is_shared and not allows_many and not (is_pinned and "ReadWriteOnce" in modes):
        return Finding(
            Level.ERROR,
            f"{title}, so {request.num_nodes} nodes on several machines cannot share it.",
            "Use a ReadWriteMany PVC or S3, or pin the job to one machine with "
            "kubernetes.io/hostname in node_selector.",
        )
    return Finding(Level.OK, f"{title}, and {dig(pvc, 'status').get('phase', 'new')}.")


def check_s3(api: Api, request: Request) -> Iterator[Finding]:
    placement = request.placement
    if uris.parse(request.spec.folder).scheme != "s3":
        return
    if _is_loopback(endpoint := placement.env.get(env.S3_ENDPOINT, "")):
        message = f"The S3 endpoint for the pods is {endpoint}, which in a pod is the pod itself."
        fix = "Set s3.endpoint in the site file to the address inside the cluster."
        yield Finding(Level.WARNING, message, fix)
    if not placement.s3_secret:
        if "AWS_ACCESS_KEY_ID" not in {**placement.secret_env, **placement.env, **request.env}:
            message = "No Secret gives the pods S3 keys, so they need a role of their own."
            level = Level.OK if placement.service_account else Level.WARNING
            yield Finding(level, message, "If they have none, set s3.secret in the site file.")
        return
    secret, keys = api.get(SECRETS, placement.s3_secret), list(env.S3_SECRET_KEYS)
    if not any(set(pair) <= dig(secret or {}, "data").keys() for pair in (keys[:2], keys[2:4])):
        pairs = f"{' and '.join(keys[:2])}, or {' and '.join(keys[2:4])}"
        fault = "lacks the S3 keys" if secret else "does not exist"
        raise UsageError(
            f"The Secret {placement.s3_secret} {fault} in the namespace {api.namespace}.",
            fix=f"{'Give it' if secret else 'Create it, with'} {pairs}.",
        )
    yield Finding(Level.OK, f"The Secret {placement.s3_secret} has the S3 keys.")


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False

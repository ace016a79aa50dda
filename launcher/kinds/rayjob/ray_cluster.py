"""Reads a RayCluster, and passes variables to a job that runs on an existing one."""

from collections.abc import Mapping

import yaml

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.kinds import pod_template
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig, main_container
from kfp_trainjob.launcher.request import Request

CLUSTERS = Resource("ray.io/v1", "rayclusters")
_ESCAPES = {"$": "KFP_TRAINJOB_DOLLAR", "`": "KFP_TRAINJOB_BACKTICK"}


def head_image(cluster_spec: Object) -> str:
    return str(main_container(dig(cluster_spec, "headGroupSpec", "template")).get("image", ""))


def runtime_env(job_spec: Object) -> object:
    return yaml.safe_load(job_spec.get("runtimeEnvYAML") or "{}") or {}


def check_storage(request: Request, cluster: Object) -> Finding:
    """Check that the cluster's pods reach the storage, since a job cannot add a volume to them."""
    storage = uris.parse(request.spec.folder)
    title = f"The RayCluster {cluster['metadata']['name']}"
    head = dig(cluster, "spec", "headGroupSpec", "template")
    volumes = dig(head, "spec").get("volumes", [])
    pvcs = {each["name"]: dig(each, "persistentVolumeClaim").get("claimName") for each in volumes}
    mounted = [
        (each["mountPath"].rstrip("/"), pvcs.get(each["name"]))
        for each in main_container(head).get("volumeMounts", [])
        if not each.get("subPath")
    ]
    if storage.scheme == "pvc" and (storage.mount, storage.host) not in mounted:
        return Finding(
            Level.WARNING if request.documents else Level.ERROR,
            f"{title} does not mount the PVC {storage.host} at {storage.mount}.",
            "Add that mount to its head and workers, or use S3 with keys that the cluster has.",
        )
    return Finding(Level.OK, f"{title} is {dig(cluster, 'status').get('state', 'not yet ready')}.")


def escape_for_shell(variables: Mapping[str, str], submitter: Object) -> dict[str, str]:
    """Return values that reach Ray unchanged, and give the submitter the variables that they use.

    KubeRay puts the values between double quotes in a bash script, and doubles every backslash. So
    a character that bash acts on can come only from a variable, whose value bash leaves alone.
    """
    container = main_container(submitter)
    used = {sign: name for sign, name in _ESCAPES.items() if sign in "".join(variables.values())}
    if not used or container.get("command"):
        return dict(variables)
    if not container:
        name = next(name for name, value in variables.items() if used.keys() & set(value))
        fix = "Give the manifest a submitterPodTemplate, through which the value can be passed."
        raise UsageError(f"KubeRay's shell would change the $ or ` in {name}.", fix=fix)
    own = [{"name": name, "value": pod_template.literal(sign)} for sign, name in used.items()]
    container["env"] = [*container.get("env", []), *own]
    table = {ord(sign): f"${{{name}}}" for sign, name in used.items()}
    return {name: value.translate(table) for name, value in variables.items()}

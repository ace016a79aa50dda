"""What every kind of job needs in its pods: the bootstrap, storage, shared memory and settings."""

import json
import re
from collections.abc import Mapping

from kfp_trainjob.contract import env, job_spec, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import quantities
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.request import GRACE_SECONDS, Mount, Request

COMMAND = ["python3", f"{env.JOB_MOUNT}/{job_spec.LIBRARY_FILE}"]
# For a pod that only starts others, or copies files.
SMALL = {"cpu": "500m", "memory": "1Gi"}
SCHEDULERS = {"coscheduling": "scheduler-plugins-scheduler", "volcano": "volcano"}
_ODH = "trainer.opendatahub.io"
_NO_LIMIT_SECONDS = 7 * 86400


def literal(value: str) -> str:
    """Kubernetes expands $(NAME) in a variable's value, and turns $$ into $."""
    return value.replace("$", "$$")


def exactly(resources: Mapping[str, str]) -> Object:
    return {"requests": dict(resources), "limits": dict(resources)}


def template(
    request: Request,
    name: str,
    container: str,
    *,
    devices: bool = True,
    size: Mapping[str, str] | None = None,
    starts: bool = True,
) -> Object:
    """A whole pod, for the kinds that have no runtime. `starts` runs the bootstrap in it."""
    grace = request.grace_period or GRACE_SECONDS
    own_volumes, mounts = volumes(request, name)
    resources = size or {k: v for k, v in request.resources.items() if devices or "/" not in k}
    fields: Object = {"name": container, "image": request.spec.image, "volumeMounts": mounts}
    fields["env"] = variables(request, grace, resources)
    if starts:
        fields |= {"command": COMMAND, "args": [request.spec.mode, env.JOB_MOUNT]}
    if resources:
        fields["resources"] = exactly(resources)
    spec = {**scheduling(request), "containers": [fields], "volumes": own_volumes}
    spec["terminationGracePeriodSeconds"] = grace
    if gang := request.placement.gang:
        spec["schedulerName"] = SCHEDULERS[gang]
    # So that one patch serves every kind, `node` stands for the container.
    patch = dict(request.placement.patch.get("pod") or {})
    if given := patch.get("spec", {}).get("containers"):
        renamed = [{**c, "name": container} if c.get("name") == "node" else c for c in given]
        patch["spec"] = {**patch["spec"], "containers": renamed}
    patched: Object = merge({"metadata": job_labels.of_pods(request, name), "spec": spec}, patch)
    return patched


def output(
    request: Request, path: str = env.OUTPUT_MOUNT
) -> tuple[list[Object], str, Object | None]:
    """For pods without our bootstrap: their variables, and the claim and its mount if any."""
    target = uris.parse(request.spec.output_uri)
    values = {**request.env, env.OUTPUT_URI: str(target)}
    if request.spec.params:
        values[env.PARAMS] = json.dumps(request.spec.params)
    if target.scheme == "pvc":
        values |= {env.OUTPUT_DIR: path, env.OUTPUT_URI: path}
        values = {key: value.replace(env.OUTPUT_DIR_TOKEN, path) for key, value in values.items()}
        return _entries(request, values), target.host, {"mountPath": path, "subPath": target.path}
    if path != env.OUTPUT_MOUNT:
        raise UsageError(
            f"The job writes to {path}, which S3 cannot be.", fix="Use pvc:// storage."
        )
    s3 = {"AWS_ENDPOINT_URL": env.S3_ENDPOINT, "AWS_DEFAULT_REGION": env.S3_REGION}
    given = request.placement.env
    values = {name: given[ours] for name, ours in s3.items() if ours in given} | values
    values = {k: v.replace(env.OUTPUT_DIR_TOKEN, str(target)) for k, v in values.items()}
    return _entries(request, values, _s3_keys(request)), "", None


def variables(request: Request, grace: int, sources: object) -> list[Object]:
    """`sources` is all that could give the pod a GPU, beside the patch."""
    placement = request.placement
    # Or torchrun would give up on a node that is still starting, before our own limit does.
    patience = (request.limits.startup_timeout or _NO_LIMIT_SECONDS) + 600
    values = {env.CACHE: env.SCRATCH_MOUNT, "PET_RDZV_CONF": f"timeout={patience}"}
    values[env.GRACE_SECONDS] = str(grace)
    if cores := quantities.read(request.resources.get("cpu")):
        # torch would start a thread for each of the machine's cores, whatever the pod's share.
        values["OMP_NUM_THREADS"] = str(max(1, int(cores / request.procs)))
    if not re.search(r"(?i)gpu|nvidia|resourceClaims", json.dumps([sources, placement.patch])):
        # The stock image says "all", and on many clusters it would get other jobs' GPUs.
        values["NVIDIA_VISIBLE_DEVICES"] = "void"
    references = _s3_keys(request)
    if placement.s3_secret:
        values[env.S3_SECRET] = placement.s3_secret
    if placement.annotations.get(f"{_ODH}/progression-tracking") == "true":
        values[env.METRICS_PORT] = placement.annotations.get(f"{_ODH}/metrics-port", "28080")
        references[env.METRICS_HOST] = {"fieldRef": {"fieldPath": "status.podIP"}}
    return _entries(request, {**values, **placement.env, **request.env}, references)


def _s3_keys(request: Request) -> Object:
    secret = request.placement.s3_secret
    return {
        name: {"secretKeyRef": {"name": secret, "key": key, "optional": True}}
        for key, name in (env.S3_SECRET_KEYS.items() if secret else ())
    }


def _entries(
    request: Request, values: Mapping[str, str], references: Object | None = None
) -> list[Object]:
    entries = {name: {"valueFrom": source} for name, source in (references or {}).items()}
    entries |= {name: {"value": literal(value)} for name, value in values.items()}
    for name, source in request.placement.secret_env.items():
        secret, _, key = source.partition("/")
        entries[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    entries |= {name: {"value": literal(values[name])} for name in request.env}
    return [{"name": name, **entry} for name, entry in entries.items()]


def scheduling(request: Request) -> Object:
    """The fields that every pod of the job gets, an initializer's too."""
    placement = request.placement
    fields = {
        "serviceAccountName": placement.service_account,
        "nodeSelector": dict(placement.node_selector),
        "affinity": dict(placement.affinity),
        "tolerations": [dict(toleration) for toleration in placement.tolerations],
        "imagePullSecrets": [{"name": secret} for secret in placement.pull_secrets],
    }
    return {key: value for key, value in fields.items() if value}


def sharing(group: int, *, has_ssh: bool) -> Object:
    """Return the securityContext through which a pod shares the storage's claim."""
    if has_ssh:  # fsGroup would let the group read the ssh key, which ssh refuses.
        return {"supplementalGroups": [group]}
    return {"fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch"}


def volumes(request: Request, name: str) -> tuple[list[Object], list[Object]]:
    """The volumes, and the container's mounts. `name` is the job's, and its ConfigMap's."""
    own: list[tuple[str, str, Object]] = [
        ("job", env.JOB_MOUNT, {"configMap": {"name": name}}),
        ("scratch", env.SCRATCH_MOUNT, {"emptyDir": {}}),
        # The default 64 MiB is too little for data loaders and NCCL. This may grow to the
        # pod's memory limit.
        ("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    ]
    sources = {f"kfp-trainjob-{role}": source for role, _, source in own}
    mounts: list[Object] = [{"name": f"kfp-trainjob-{r}", "mountPath": path} for r, path, _ in own]
    claims: dict[str, str] = {}
    for index, mount in enumerate(request.mounts):
        volume = f"kfp-trainjob-{mount.kind}-{index}"
        if mount.kind == "pvc":  # A pod that has one claim as two volumes can hang in the kubelet.
            volume = claims.setdefault(mount.name, volume)
        sources[volume] = _source(mount)
        options = {"subPath": mount.sub_path, "readOnly": mount.read_only}
        given = {key: value for key, value in options.items() if value}
        mounts.append({"name": volume, "mountPath": mount.path, **given})
    return [{"name": volume, **source} for volume, source in sources.items()], mounts


def _source(mount: Mount) -> Object:
    if mount.kind == "pvc":
        return {"persistentVolumeClaim": {"claimName": mount.name}}
    if mount.kind == "secret":
        return {"secret": {"secretName": mount.name}}
    return {"configMap": {"name": mount.name}}

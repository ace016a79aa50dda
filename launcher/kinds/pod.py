"""What every kind of job needs in its pods: the bootstrap, storage, shared memory and settings."""

from kfp_trainjob.contract import env, job
from kfp_trainjob.launcher.objects import Object
from kfp_trainjob.launcher.request import Mount, Request

COMMAND = ["python3", f"{env.JOB_MOUNT}/{job.LIBRARY_FILE}"]
_ODH = "trainer.opendatahub.io"
_NO_LIMIT_SECONDS = 7 * 86400


def literal(value: str) -> str:
    """Kubernetes expands $(NAME) in a variable's value, and turns $$ into $."""
    return value.replace("$", "$$")


def variables(request: Request, grace: int) -> list[Object]:
    placement = request.placement
    # Or torchrun would give up on a node that is still starting, before our own limit does.
    patience = (request.limits.startup_timeout or _NO_LIMIT_SECONDS) + 600
    values = {env.CACHE: env.SCRATCH_MOUNT, "PET_RDZV_CONF": f"timeout={patience}"}
    values[env.GRACE_SECONDS] = str(grace)
    if cpu := request.resources.get("cpu"):
        # torch would start a thread for each of the machine's cores, whatever the pod's share.
        cores = float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu)
        values["OMP_NUM_THREADS"] = str(max(1, int(cores / request.procs)))
    references: Object = {}
    if secret := placement.s3_secret:
        values[env.S3_SECRET] = secret
        references = {
            name: {"secretKeyRef": {"name": secret, "key": key, "optional": True}}
            for key, name in env.S3_SECRET_KEYS.items()
        }
    if placement.annotations.get(f"{_ODH}/progression-tracking") == "true":
        values[env.METRICS_PORT] = placement.annotations.get(f"{_ODH}/metrics-port", "28080")
        references[env.METRICS_HOST] = {"fieldRef": {"fieldPath": "status.podIP"}}
    entries = {name: {"valueFrom": source} for name, source in references.items()}
    entries |= {
        name: {"value": literal(value)} for name, value in {**values, **placement.env}.items()
    }
    for name, source in placement.secret_env.items():
        secret, _, key = source.partition("/")
        entries[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    entries |= {name: {"value": literal(value)} for name, value in request.env.items()}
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

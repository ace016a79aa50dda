"""What every kind of job needs in its pods: the bootstrap, storage, shared memory and settings."""

from typing import Any

from kfp_trainjob.contract import env, job, uris
from kfp_trainjob.launcher.request import Request

Object = dict[str, Any]

COMMAND = ["python3", f"{env.JOB_MOUNT}/{job.LIBRARY_FILE}"]


def variables(request: Request) -> list[Object]:
    values = {env.CACHE: env.SCRATCH_MOUNT}
    if cpu := request.resources.get("cpu"):
        # torch would start a thread for each of the machine's cores, whatever the pod's share.
        cores = float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu)
        values["OMP_NUM_THREADS"] = str(max(1, int(cores / request.procs)))
    references = {}
    if secret := request.placement.s3_secret:
        values[env.S3_SECRET] = secret
        references = {
            name: {"secretKeyRef": {"name": secret, "key": key, "optional": True}}
            for key, name in env.S3_SECRET_KEYS.items()
        }
    values |= {**request.placement.env, **request.env}
    # Kubernetes expands $(NAME) in a value, and turns $$ into $.
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()] + [
        {"name": name, "valueFrom": source}
        for name, source in references.items()
        if name not in values
    ]


def spec(request: Request, name: str, container: str) -> Object:
    """The pod fields to lay over a template. `name` is the job's, and its ConfigMap's."""
    mounts: list[tuple[str, str, Object]] = [
        ("job", env.JOB_MOUNT, {"configMap": {"name": name}}),
        ("scratch", env.SCRATCH_MOUNT, {"emptyDir": {}}),
        # The default 64 MiB is too little for data loaders and NCCL. This may grow to the
        # pod's memory limit.
        ("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    ]
    storage = uris.parse(request.spec.folder)
    if storage.scheme == "pvc":
        mounts.append(
            ("storage", storage.mount, {"persistentVolumeClaim": {"claimName": storage.host}})
        )
    placement = request.placement
    fields = {
        "volumes": [{"name": f"kfp-trainjob-{role}", **source} for role, _, source in mounts],
        "containers": [
            {
                "name": container,
                "volumeMounts": [
                    {"name": f"kfp-trainjob-{role}", "mountPath": path} for role, path, _ in mounts
                ],
            }
        ],
        "tolerations": [dict(toleration) for toleration in placement.tolerations],
        "imagePullSecrets": [{"name": secret} for secret in placement.pull_secrets],
    }
    return {key: value for key, value in fields.items() if value}

"""Builds what an administrator applies once: RBAC, runtimes and a PVC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kfp_trainjob.components.config import resources, validators
from kfp_trainjob.components.config.site import Site, group_of, image_for
from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.pod_template import SCHEDULERS
from kfp_trainjob.launcher.kinds.trainjob import runtimes
from kfp_trainjob.launcher.kube import rbac
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.preflight import step_role
from kfp_trainjob.launcher.request import GRACE_SECONDS

_NAME = "kfp-trainjob"
_UID = 1000


@dataclass(frozen=True, kw_only=True)
class Installation:
    """The options of `kfp-trainjob manifests`."""

    multi_user: bool
    open_data_hub: bool
    openshift: bool
    service_account: str | None
    gang: str | None
    size: str
    storage_class: str | None


def build(site: Site, parts: Sequence[str], options: Installation) -> list[Object]:
    """Return the objects of the named parts, or of all that the site needs."""
    if options.multi_user and not site.namespace:
        raise UsageError("--multi-user needs the profile's namespace.", fix="Pass it with -n.")
    if options.open_data_hub and not site.namespace:
        raise UsageError("--open-data-hub needs the project's namespace.", fix="Pass it with -n.")
    namespace = site.namespace or "kubeflow"
    makers: dict[str, Callable[[], list[Object]]] = {
        "rbac": lambda: _rbac(namespace, options),
        "runtime": lambda: [_runtime(namespace, site, options)],
        "cluster-runtime": lambda: [_runtime("", site, options)],
        "pvc": lambda: [_pvc(namespace, site, options)],
    }
    parts = [validators.one_of(part, "part", makers) for part in parts]
    if not parts:
        on_s3 = site.storage and uris.parse(site.storage).scheme == "s3"
        parts = [part for part in makers if part != "pvc" or not on_s3]
    return [item for part in dict.fromkeys(parts) for item in makers[part]()]


def _rbac(namespace: str, options: Installation) -> list[Object]:
    stock = "default-editor" if options.multi_user else "pipeline-runner"
    if options.open_data_hub:  # Its dashboard names a project's pipeline server dspa.
        stock = "pipeline-runner-dspa"
    account = validators.object_name(options.service_account or stock, "--service-account")
    users = [rbac.user_of(namespace, account)]
    # A binding lists its subjects in full, so each account has its own and replaces no other's.
    role, binding = rbac.grant(_NAME, step_role.namespaced(), users, namespace)
    binding["metadata"]["name"] = f"{_NAME}-{account}"
    wide_role, wide_binding = rbac.grant(f"{_NAME}-runtimes", step_role.cluster_wide(), users, "")
    wide_binding["metadata"]["name"] = f"{_NAME}-runtimes.{namespace}.{account}"
    return [role, binding, wide_role, wide_binding]


def _runtime(namespace: str, site: Site, options: Installation) -> Object:
    identity: Object = {}
    if not options.openshift and not options.open_data_hub:
        identity["runAsUser"] = _UID
        if (group := group_of(site)) is not None:
            identity |= {"runAsGroup": group, "fsGroup": group}
            identity["fsGroupChangePolicy"] = "OnRootMismatch"
    container = {
        "name": runtimes.CONTAINER,
        "image": image_for(site, "runtime"),
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod: Object = {
        # With backoffLimit 0, a crash frees the GPUs at once and its pod keeps its log.
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": site.grace_period or GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            **identity,
        },
        "containers": [container],
    }
    no_sidecar = {part: {job_labels.ISTIO: "false"} for part in ("labels", "annotations")}
    job = {
        "metadata": {"labels": {runtimes.ANCESTOR: "trainer"}},
        "spec": {"backoffLimit": 0, "template": {"metadata": no_sidecar, "spec": pod}},
    }
    spec: Object = {
        "mlPolicy": {"numNodes": 1, "torch": {}},
        "template": {"spec": {"replicatedJobs": [{"name": runtimes.CONTAINER, "template": job}]}},
    }
    if options.gang:
        spec["podGroupPolicy"], pod["schedulerName"] = {options.gang: {}}, SCHEDULERS[options.gang]
    return {
        "apiVersion": runtimes.API_VERSION,
        "kind": runtimes.NAMESPACED if namespace else runtimes.CLUSTER_WIDE,
        "metadata": {
            "name": f"{_NAME}-{options.gang}" if options.gang else _NAME,
            **({"namespace": namespace} if namespace else {}),
            "labels": {runtimes.FRAMEWORK_LABEL: "torch"},
        },
        "spec": spec,
    }


def _pvc(namespace: str, site: Site, options: Installation) -> Object:
    storage = uris.parse(site.storage or ".")
    size = resources.quantity("storage", options.size, "--size")
    spec: Object = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": size}}}
    if options.storage_class:
        spec["storageClassName"] = validators.object_name(options.storage_class, "--storage-class")
    name = storage.host if storage.scheme == "pvc" else "models"
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": spec,
    }

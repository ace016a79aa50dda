"""The schemas of four Trainer releases, which share one API version."""

from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kube.objects import Object

_IN_A_PATCH = ("trainingRuntimeSpec", "template", "spec", "replicatedJobs", "template", "spec")


@dataclass(frozen=True)
class Schema:
    release: str
    override: str  # The field that changes pods.
    pod_fields: frozenset[str]

    @property
    def has_pod_metadata(self) -> bool:
        return self.override != "podSpecOverrides"


_V20 = frozenset(
    {"serviceAccountName", "nodeSelector", "tolerations", "volumes", "schedulingGates"}
    | {"containers", "initContainers"}
)
_V21 = _V20 | {"affinity", "imagePullSecrets"}
_V22 = _V21 | {"securityContext"}
# These are for rendering without a cluster. A test compares them with the real schemas.
RELEASES = {
    "v2.0": Schema("v2.0", "podSpecOverrides", _V20),
    "v2.1": Schema("v2.1", "podTemplateOverrides", _V21),
    "v2.2": Schema("v2.2", "runtimePatches", _V22),
    "v2.3": Schema("v2.3", "runtimePatches", _V22 | {"terminationGracePeriodSeconds"}),
}
NEWEST = RELEASES["v2.3"]


def read(document: Object) -> Schema:
    """Read the schema from the API group's OpenAPI document, which every account may get."""
    schemas = document["components"]["schemas"]
    job: Object = next((schemas[name] for name in schemas if name.endswith(".TrainJob")), {})

    def fields(*path: str) -> frozenset[str]:
        node = job
        for name in ("spec", *path):
            node = node.get("properties", {}).get(name, {})
            node = node.get("items", node)
        return frozenset(node.get("properties", {}))

    if patched := fields("runtimePatches", *_IN_A_PATCH, "template", "spec"):
        release = "v2.3" if "terminationGracePeriodSeconds" in patched else "v2.2"
        return Schema(release, "runtimePatches", patched)
    if overridden := fields("podTemplateOverrides", "spec"):
        return Schema("v2.1", "podTemplateOverrides", overridden)
    if overridden := fields("podSpecOverrides"):
        return Schema("v2.0", "podSpecOverrides", overridden - {"targetJobs"})
    raise UsageError(
        "This cluster's TrainJob has no known way to mount volumes.",
        fix="Use Trainer v2.0 to v2.3, or upgrade kfp-trainjob.",
    )

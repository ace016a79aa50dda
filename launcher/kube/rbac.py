"""The rights that a step uses, and the Role that grants them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import yaml

from kfp_trainjob.launcher.kube.objects import Object

_GROUP = "rbac.authorization.k8s.io"
# Those of standalone KFP, of Open Data Hub, and of a profile in multi-user Kubeflow.
STEP_ACCOUNT = re.compile(r"pipeline-runner(-.+)?|default-editor")
_TRAINER = "trainer.kubeflow.org"
# What PyYAML leaves unquoted and Go may read as a boolean or a number: y, 1e-4, 0o7, 0X1F, 08.
_NO_TEXT_IN_GO = re.compile(r"[yYnN]|[-+._]*[0-9][-+._0-9a-fA-FoOxX]*")
_DENIAL = re.compile(
    r'User "(?P<user>.*?)" cannot (?P<verb>\w+) resource "(?P<resource>.*?)" in API group '
    r'"(?P<group>.*?)" (?:in the namespace "(?P<namespace>.*?)"|at the cluster scope)'
)


@dataclass(frozen=True)
class Permission:
    group: str
    resource: str
    verbs: Sequence[str]
    without: str = ""  # What is lost. Empty if no job can run without it.

    def __str__(self) -> str:
        return f"{', '.join(self.verbs)} {self.resource}.{self.group}".rstrip(".")


def _for_jobs(group: str, resource: str) -> list[Permission]:
    return [
        Permission(group, resource, ["create", "get", "list", "delete"]),
        Permission(group, resource, ["watch"], "the step polls"),
        Permission(group, resource, ["patch"], "a job cannot be kept or suspended"),
    ]


BY_KIND = {
    "TrainJob": [
        *_for_jobs(_TRAINER, "trainjobs"),
        Permission(
            _TRAINER, "trainingruntimes", ["get", "list"], "a namespaced runtime is not found"
        ),
    ],
    "PyTorchJob": _for_jobs("kubeflow.org", "pytorchjobs"),
    "TFJob": _for_jobs("kubeflow.org", "tfjobs"),
    "MPIJob": _for_jobs("kubeflow.org", "mpijobs"),
    "RayJob": [
        *_for_jobs("ray.io", "rayjobs"),
        Permission("ray.io", "rayclusters", ["get"], "an existing RayCluster is not checked"),
    ],
    "JobSet": _for_jobs("jobset.x-k8s.io", "jobsets"),
    "Job": [],
}
SHARED = [
    Permission("", "configmaps", ["create", "get", "delete"]),
    Permission("", "configmaps", ["patch"], "a job cannot be kept"),
    Permission("", "pods", ["list"]),
    Permission("", "pods", ["watch"], "the step polls"),
    Permission("", "pods/log", ["get"], "the job's logs are not shown"),
    Permission("", "events", ["list", "watch"], "some reasons for waiting are not shown"),
    Permission("", "persistentvolumeclaims", ["get"], "claims are not checked"),
    Permission("batch", "jobs", ["create", "get", "patch", "delete"]),  # The lease.
    Permission("kueue.x-k8s.io", "workloads", ["list", "watch"], "a queue's reasons are not shown"),
]
# On a claim, what a manifest's pods wrote is committed by a Job.
TO_COMMIT = [Permission("batch", "jobs", ["create", "get", "list", "delete"])]
NAMESPACED = [*(right for own in BY_KIND.values() for right in own), *SHARED]
NAMESPACED += [Permission("batch", "jobs", ["list", "watch"])]
CLUSTER_WIDE = [
    Permission(
        _TRAINER, "clustertrainingruntimes", ["get", "list"], "cluster runtimes are not checked"
    )
]


@dataclass(frozen=True)
class Denial:
    user: str
    rights: Sequence[Permission]
    namespace: str  # Empty for the whole cluster.

    @classmethod
    def read(cls, message: str) -> "Denial | None":
        """None for a 403 that no Role would lift, such as a quota's."""
        if not (found := _DENIAL.search(message)):
            return None
        right = Permission(found["group"], found["resource"], [found["verb"]])
        return cls(found["user"], [right], found["namespace"] or "")

    def __str__(self) -> str:
        where = f"in the namespace {self.namespace}" if self.namespace else "in the cluster"
        return f"The account {self.user} may not {'; '.join(map(str, self.rights))} {where}."

    def remedy(self) -> str:
        """Named for what it grants, so that applying it replaces no other Role."""
        first = self.rights[0]
        who = re.sub(r"[^a-z0-9]+", "-", self.user.lower().removeprefix("system:serviceaccount:"))
        name = f"kfp-trainjob-{first.verbs[0]}-{first.resource.replace('/', '-')}-{who}"
        return as_yaml(grant(name[:200].strip("-"), self.rights, [self.user], self.namespace))


def user_of(namespace: str, account: str) -> str:
    return f"system:serviceaccount:{namespace}:{account}"


def grant(
    name: str, rights: Iterable[Permission], users: Sequence[str], namespace: str
) -> list[Object]:
    """A Role and its binding. With no namespace, a ClusterRole and its binding."""
    verbs: dict[tuple[str, str], list[str]] = {}
    for right in rights:
        verbs.setdefault((right.group, right.resource), []).extend(right.verbs)
    rules = [{"apiGroups": [g], "resources": [r], "verbs": v} for (g, r), v in verbs.items()]
    kind = "Role" if namespace else "ClusterRole"
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    binding = {
        "roleRef": {"apiGroup": _GROUP, "kind": kind, "name": name},
        "subjects": [_subject(user) for user in users],
    }
    return [
        {"apiVersion": f"{_GROUP}/v1", "kind": kind, "metadata": dict(metadata), "rules": rules},
        {"apiVersion": f"{_GROUP}/v1", "kind": f"{kind}Binding", "metadata": metadata, **binding},
    ]


def _subject(user: str) -> Object:
    if account := re.fullmatch(r"system:serviceaccount:([^:]+):([^:]+)", user):
        return {"kind": "ServiceAccount", "name": account[2], "namespace": account[1]}
    return {"apiGroup": _GROUP, "kind": "User", "name": user}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if _NO_TEXT_IN_GO.fullmatch(data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: Iterable[Object]) -> str:
    """Return YAML in which each string is a string for kubectl too."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True)

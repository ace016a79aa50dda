"""RBAC permissions, the denials that name them, and the Roles that grant them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.kube.yaml_output import as_yaml

_GROUP = "rbac.authorization.k8s.io"
# These are the step accounts of standalone KFP, Open Data Hub and multi-user Kubeflow.
STEP_ACCOUNT = re.compile(r"pipeline-runner(-.+)?|default-editor")
_DENIAL = re.compile(
    r'User "(?P<user>.*?)" cannot (?P<verb>\w+) resource "(?P<resource>.*?)" in API group '
    r'"(?P<group>.*?)" (?:in the namespace "(?P<namespace>.*?)"|at the cluster scope)'
)


@dataclass(frozen=True)
class Permission:
    group: str
    resource: str
    verbs: Sequence[str]
    loss: str = ""  # What does not work without it. It is empty if no job can run without it.

    def __str__(self) -> str:
        return f"{', '.join(self.verbs)} {self.resource}.{self.group}".rstrip(".")


@dataclass(frozen=True)
class Denial:
    user: str
    permissions: Sequence[Permission]
    namespace: str  # It is empty for the cluster scope.

    @classmethod
    def read(cls, message: str) -> "Denial | None":
        """Parse the message of a 403. Return None if no Role would help, as with a quota."""
        if not (found := _DENIAL.search(message)):
            return None
        permission = Permission(found["group"], found["resource"], [found["verb"]])
        return cls(found["user"], [permission], found["namespace"] or "")

    def __str__(self) -> str:
        where = f"in the namespace {self.namespace}" if self.namespace else "in the cluster"
        return f"The account {self.user} may not {'; '.join(map(str, self.permissions))} {where}."

    def remedy(self) -> str:
        """Return a Role as YAML. It is named for what it grants, so that it replaces no other."""
        first = self.permissions[0]
        who = re.sub(r"[^a-z0-9]+", "-", self.user.lower().removeprefix("system:serviceaccount:"))
        name = f"kfp-trainjob-{first.verbs[0]}-{first.resource.replace('/', '-')}-{who}"
        return as_yaml(grant(name[:200].strip("-"), self.permissions, [self.user], self.namespace))


def user_of(namespace: str, account: str) -> str:
    return f"system:serviceaccount:{namespace}:{account}"


def grant(
    name: str, permissions: Iterable[Permission], users: Sequence[str], namespace: str
) -> list[Object]:
    """Return a Role and its binding or, without a namespace, a ClusterRole and its binding."""
    verbs: dict[tuple[str, str], list[str]] = {}
    for permission in permissions:
        verbs.setdefault((permission.group, permission.resource), []).extend(permission.verbs)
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

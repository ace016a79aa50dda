"""Asks the cluster who this account is, and which of our rights it lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kube.client import Api, ignoring
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.kube.rbac import Permission, user_of

_REVIEWS = "/apis/authorization.k8s.io/v1"


def account(api: Api) -> str:
    review = {"kind": "SelfSubjectReview"}
    with ignoring(403, 404):
        reply = api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=review)
        return str(reply["status"]["userInfo"]["username"])
    return "YOUR-ACCOUNT"


def namespace(api: Api) -> Object:
    """Empty for an account that may not look, as most may not."""
    with ignoring(403):
        if found := api.get(Resource("v1", "namespaces", namespaced=False), api.namespace):
            return found
        raise UsageError(
            f"The namespace {api.namespace} does not exist.",
            fix="Correct -n, namespace in the site file, or the context's.",
        )
    return {}


def missing_permissions(api: Api, rights: Sequence[Permission], namespace: str) -> list[Permission]:
    """Each right that it lacks, cut down to the verbs that it lacks."""
    rules: list[Object] = []
    if namespace:
        body = {"spec": {"namespace": namespace}}
        review = api.call("POST", f"{_REVIEWS}/selfsubjectrulesreviews", body=body)
        rules = dig(review, "status").get("resourceRules") or []

    def may(right: Permission, verb: str) -> bool:
        if any(_grants(rule, right, verb) for rule in rules):
            return True
        # The list of rules leaves out what a cloud's own authoriser allows.
        spec = _question(right, verb, namespace)
        review = api.call("POST", f"{_REVIEWS}/selfsubjectaccessreviews", body={"spec": spec})
        return bool(review["status"]["allowed"])

    return _cut(rights, may)


def missing_permissions_of(
    api: Api, rights: Sequence[Permission], service_account: str
) -> list[Permission]:
    """Return the same for another account, which a namespace's administrator may ask."""
    groups = ["system:serviceaccounts", f"system:serviceaccounts:{api.namespace}"]
    who = {"user": user_of(api.namespace, service_account)}
    path = f"{_REVIEWS}/namespaces/{api.namespace}/localsubjectaccessreviews"

    def may(right: Permission, verb: str) -> bool:
        spec = _question(right, verb, api.namespace) | who
        spec["groups"] = [*groups, "system:authenticated"]
        return bool(api.call("POST", path, body={"spec": spec})["status"]["allowed"])

    return _cut(rights, may)


def _question(right: Permission, verb: str, namespace: str) -> Object:
    resource, _, subresource = right.resource.partition("/")
    what = {"group": right.group, "resource": resource, "subresource": subresource}
    return {"resourceAttributes": {**what, "verb": verb, "namespace": namespace}}


def _cut(rights: Sequence[Permission], may: Callable[[Permission, str], bool]) -> list[Permission]:
    cut = (replace(r, verbs=[verb for verb in r.verbs if not may(r, verb)]) for r in rights)
    return [right for right in cut if right.verbs]


def _grants(rule: Object, right: Permission, verb: str) -> bool:
    wanted = {"apiGroups": right.group, "resources": right.resource, "verbs": verb}
    matches = ({"*", value} & set(rule.get(key) or []) for key, value in wanted.items())
    return not rule.get("resourceNames") and all(matches)

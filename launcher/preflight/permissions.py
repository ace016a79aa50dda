"""Asks the cluster who this account is, and which RBAC permissions it lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ignoring
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.kube.rbac import Permission, user_of

_REVIEWS = "/apis/authorization.k8s.io/v1"
_May = Callable[[Permission, str], bool]  # Answers whether the account has one verb.


def account(api: Api) -> str:
    review = {"kind": "SelfSubjectReview"}
    with ignoring(403, 404):
        reply = api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=review)
        return str(reply["status"]["userInfo"]["username"])
    return "YOUR-ACCOUNT"


def namespace(api: Api) -> Object:
    """Return the Namespace, or an empty dict if the account may not read it, as most may not."""
    with ignoring(403):
        if found := api.get(Resource("v1", "namespaces", namespaced=False), api.namespace):
            return found
        fix = "Correct namespace (-n), or that of the site file or the context."
        raise UsageError(f"The namespace {api.namespace} does not exist.", fix=fix)
    return {}


def missing_permissions(api: Api, needed: Sequence[Permission], namespace: str) -> list[Permission]:
    """Return the permissions that this account lacks, each with only the denied verbs."""
    rules: list[Object] = []
    if namespace:
        body = {"spec": {"namespace": namespace}}
        review = api.call("POST", f"{_REVIEWS}/selfsubjectrulesreviews", body=body)
        rules = dig(review, "status").get("resourceRules") or []

    def may(permission: Permission, verb: str) -> bool:
        if any(_grants(rule, permission, verb) for rule in rules):
            return True
        # The list of rules leaves out what a cloud's own authoriser allows.
        spec = _review_spec(permission, verb, namespace)
        review = api.call("POST", f"{_REVIEWS}/selfsubjectaccessreviews", body={"spec": spec})
        return bool(review["status"]["allowed"])

    return _denied(needed, may)


def missing_permissions_of(
    api: Api, needed: Sequence[Permission], service_account: str
) -> list[Permission]:
    """Return the permissions that another account lacks. Only an administrator may ask."""
    groups = ["system:serviceaccounts", f"system:serviceaccounts:{api.namespace}"]
    who = {"user": user_of(api.namespace, service_account)}
    path = f"{_REVIEWS}/namespaces/{api.namespace}/localsubjectaccessreviews"

    def may(permission: Permission, verb: str) -> bool:
        spec = _review_spec(permission, verb, api.namespace) | who
        spec["groups"] = [*groups, "system:authenticated"]
        return bool(api.call("POST", path, body={"spec": spec})["status"]["allowed"])

    return _denied(needed, may)


def _review_spec(permission: Permission, verb: str, namespace: str) -> Object:
    resource, _, subresource = permission.resource.partition("/")
    what = {"group": permission.group, "resource": resource, "subresource": subresource}
    return {"resourceAttributes": {**what, "verb": verb, "namespace": namespace}}


def _denied(needed: Sequence[Permission], may: _May) -> list[Permission]:
    reduced = (replace(r, verbs=[verb for verb in r.verbs if not may(r, verb)]) for r in needed)
    return [permission for permission in reduced if permission.verbs]


def _grants(rule: Object, permission: Permission, verb: str) -> bool:
    wanted = {"apiGroups": permission.group, "resources": permission.resource, "verbs": verb}
    matches = ({"*", value} & set(rule.get(key) or []) for key, value in wanted.items())
    return not rule.get("resourceNames") and all(matches)

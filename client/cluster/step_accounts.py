"""Finds the accounts that KFP runs steps as, and checks their RBAC permissions for `doctor`."""

from collections.abc import Iterator, Sequence

from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.kube import rbac
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ignoring
from kfp_trainjob.launcher.kube.objects import Resource
from kfp_trainjob.launcher.preflight import permissions, step_role
from kfp_trainjob.launcher.request import Request

_ACCOUNTS = Resource("v1", "serviceaccounts")
_LATER = "Each step checks its own permissions before its job."


def existing(api: Api) -> list[str] | None:
    """Return None where this account may not list them."""
    with ignoring(403):
        return [each["metadata"]["name"] for each in api.list(_ACCOUNTS)]
    return None


def of_steps(api: Api) -> list[str]:
    own = permissions.account(api).removeprefix(rbac.user_of(api.namespace, ""))
    return list(filter(rbac.STEP_ACCOUNT.fullmatch, existing(api) or [own]))


def check(api: Api, request: Request, names: Sequence[str]) -> Iterator[Finding]:
    if not names:
        message = f"No account of KFP's steps is seen in the namespace {api.namespace}."
        yield Finding(Level.SKIPPED, message, f"Name it with --service-account. {_LATER}")
    own, known = permissions.account(api), existing(api)
    for name in names:
        if known is not None and name not in known:
            message = f"There is no ServiceAccount {name} in the namespace {api.namespace}."
            yield Finding(Level.ERROR, message, choices(name, known))
        elif rbac.user_of(api.namespace, name) != own:
            yield _of_account(api, request, name)


def _of_account(api: Api, request: Request, name: str) -> Finding:
    wanted = step_role.for_request(request, uses_kueue=bool(request.placement.queue))
    with ignoring(403):
        if not (lacked := permissions.missing_permissions_of(api, wanted, name)):
            return Finding(Level.OK, f"The steps' account {name} has all that a step needs.")
        denial = rbac.Denial(rbac.user_of(api.namespace, name), lacked, api.namespace)
        level = Level.WARNING if all(each.loss for each in lacked) else Level.ERROR
        command = f"kfp-trainjob manifests rbac -n {api.namespace} --service-account {name}"
        fix = f"Apply what `{command}` prints, or give doctor the account that your runs use."
        return Finding(level, str(denial), fix)
    message = f"This account may not ask for the permissions of {name}."
    return Finding(Level.SKIPPED, message, _LATER)

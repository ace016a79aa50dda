"""Finds out which kinds of job a cluster serves."""

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ignoring


def served_among(api: Api, candidates: list[Kind]) -> list[Kind]:
    plurals: dict[str, list[str]] = {}
    for root in dict.fromkeys(kind.resource.root for kind in candidates):
        with ignoring(404):
            plurals[root] = [each["name"] for each in api.call("GET", root)["resources"]]
    return [k for k in candidates if k.resource.plural in plurals.get(k.resource.root, [])]


def missing(api: Api, name: str = kinds.DEFAULT.name) -> UsageError:
    """Return the error for a kind that is not served. It offers one with the same framework."""
    wanted, fix = kinds.get(name), "Install it, or switch to a context that has it."
    choosable = [kind for kind in kinds.ALL if not (kind.needs_manifest or wanted.needs_manifest)]
    alike = [kind for kind in choosable if kind.framework is wanted.framework and kind.name != name]
    if others := served_among(api, alike):
        fix = (
            f"It serves {(other := others[0].name)}, which runs the same pipeline: set "
            f'kind = "{other}" in the site file, or pass kind="{other}" to train.'
        )
    products = " or ".join(kind.product for kind in kinds.named(name))
    return UsageError(f"This cluster does not have {products}, for a {name}.", fix=fix)

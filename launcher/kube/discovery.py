"""Which kinds of job a cluster serves, and which runtimes it has."""

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kinds.trainjob_runtimes import KINDS
from kfp_trainjob.launcher.kube.client import Api, ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import Object


def served_among(api: Api, candidates: list[Kind]) -> list[Kind]:
    plurals: dict[str, list[str]] = {}
    for root in dict.fromkeys(kind.resource.root for kind in candidates):
        with ignoring(404):
            plurals[root] = [each["name"] for each in api.call("GET", root)["resources"]]
    return [k for k in candidates if k.resource.plural in plurals.get(k.resource.root, [])]


def served_resource(api: Api, name: str) -> Kind:
    if found := served_among(api, kinds.named(name)):
        return found[0]
    raise missing(api, name)


def missing(api: Api, name: str) -> UsageError:
    others = [kind.name for kind in served_among(api, kinds.ALL)]
    fix = "Install it, or switch to a context that has it."
    if (swap := {"TrainJob": "PyTorchJob", "PyTorchJob": "TrainJob"}.get(name)) in others:
        fix = (
            f'It serves {swap}, which runs the same pipeline: set kind = "{swap}" in the site '
            f'file, or pass kind="{swap}" to train.'
        )
    product = (
        "Training Operator v1 or the MPI Operator"
        if name == "MPIJob"
        else kinds.named(name)[0].product
    )
    return UsageError(f"This cluster does not have {product}, for a {name}.", fix=fix)


def runtimes(api: Api) -> tuple[list[Object], list[ApiError]]:
    """Those that this account can see, and the refusals for the rest."""
    found: list[Object] = []
    refusals = []
    for kind, resource in KINDS.items():
        try:
            found += [{**runtime, "kind": kind} for runtime in api.list(resource)]
        except ApiError as error:
            if error.status != 403:
                raise
            refusals.append(error)
    return found, refusals

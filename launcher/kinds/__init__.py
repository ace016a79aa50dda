"""One adapter for each kind of job. All that is particular to a kind is in its adapter. Private."""

from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kinds.batch_job import BatchJob
from kfp_trainjob.launcher.kinds.jobset import JobSet
from kfp_trainjob.launcher.kinds.rayjob.adapter import RayJob
from kfp_trainjob.launcher.kinds.training_operator.adapters import MPIJob, PyTorchJob, TFJob
from kfp_trainjob.launcher.kinds.trainjob.adapter import TrainJob
from kfp_trainjob.launcher.kube.objects import CONFIG_MAPS, PVCS, Object, Resource
from kfp_trainjob.launcher.request import Request

DEFAULT = TrainJob()
ALL: list[Kind] = [
    DEFAULT,
    PyTorchJob(),
    TFJob(),
    MPIJob("v2beta1"),  # A cluster serves only one of the two versions.
    MPIJob("v1"),
    RayJob(),
    JobSet(),
]


def names() -> list[str]:
    """Return the values that `kind=` takes."""
    return list(dict.fromkeys(kind.name for kind in ALL if not kind.needs_manifest))


def named(name: str) -> list[Kind]:
    """Return each version of the kind with that name, the preferred one first."""
    return [kind for kind in [*ALL, BatchJob()] if kind.name == name]


def get(name: str) -> Kind:
    return named(name)[0]


def of(document: Object) -> Kind | None:
    """Return the adapter for a document that is a job."""
    wanted = document.get("kind"), document.get("apiVersion")
    return next((kind for kind in ALL if (kind.name, kind.resource.api_version) == wanted), None)


def related_to(document: Object) -> Kind | None:
    """Return the adapter for a job, or for an object that jobs run on, such as a runtime."""
    name = str(document.get("kind"))
    found = (kind for kind in ALL if name in (kind.name, *kind.companions, *kind.existing_objects))
    return of(document) or next(found, None)


def companions() -> dict[str, Resource]:
    """Return the kinds of object that a user's manifest may hold beside its job."""
    core = {"ConfigMap": CONFIG_MAPS, "PersistentVolumeClaim": PVCS}
    return core | {name: resource for kind in ALL for name, resource in kind.companions.items()}


def is_child(job: Object) -> bool:
    """Return whether the job is a part of another job, as the JobSet of a TrainJob is."""
    return any(of(owner) for owner in job["metadata"].get("ownerReferences", []))


def describe(request: Request) -> str:
    """Return the job's size in words, such as "2 nodes with 4 processes each"."""
    return get(request.kind).describe(request)

"""One adapter for each kind of job: data and pure functions, no API calls. Private."""

from kfp_trainjob.launcher.kinds.base import Kind
from kfp_trainjob.launcher.kinds.jobset import CommitJob, JobSet
from kfp_trainjob.launcher.kinds.rayjob import RayJob
from kfp_trainjob.launcher.kinds.training_operator import MPIJob, PyTorchJob, TFJob
from kfp_trainjob.launcher.kinds.trainjob import TrainJob

__all__: list[str] = []

# A cluster serves one of the two MPIJobs.
ALL: list[Kind] = [
    TrainJob(),
    PyTorchJob(),
    TFJob(),
    MPIJob("v2beta1"),
    MPIJob("v1"),
    RayJob(),
    JobSet(),
]
DEFAULT = ALL[0]


def names() -> list[str]:
    """Return the values that `kind=` takes."""
    return list(dict.fromkeys(kind.name for kind in ALL if not kind.needs_manifest))


def get(name: str) -> Kind:
    """Return the kind of that name, in its preferred version."""
    return named(name)[0]


def named(name: str) -> list[Kind]:
    return [kind for kind in [*ALL, CommitJob()] if kind.name == name]


def of(document: dict[str, object]) -> Kind | None:
    versions = named(str(document.get("kind")))
    return next(
        (k for k in versions if k in ALL and k.resource.api_version == document.get("apiVersion")),
        None,
    )

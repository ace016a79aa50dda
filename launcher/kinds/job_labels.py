"""The labels and annotations of a job, and of what belongs to it."""

from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.request import Request

KEY, RUN, JOB = "kfp-trainjob/key", "kfp-trainjob/run", "kfp-trainjob/job"
KEPT = "kfp-trainjob/kept"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
MANAGED_BY = {"app.kubernetes.io/managed-by": "kfp-trainjob"}
ISTIO = "sidecar.istio.io/inject"
_KUEUE = "kueue.x-k8s.io/"


def own_labels(request: Request) -> dict[str, str]:
    """Return the labels without Kueue's, with which it would queue the lease or each pod too."""
    given = request.placement.labels
    labels = {key: value for key, value in given.items() if not key.startswith(_KUEUE)}
    return {**MANAGED_BY, **labels, KEY: request.key}


def of_job(request: Request, name: str) -> Object:
    placement = request.placement
    queueing = {"queue-name": placement.queue, "priority-class": placement.priority}
    labels = {_KUEUE + key: value for key, value in queueing.items() if value}
    return {
        "name": name,
        "labels": {**placement.labels, **own_labels(request), **labels},
        "annotations": {**placement.annotations, RUN: request.spec.run_id},
    }


def queue_of(job: Object) -> str:
    return str(dig(job, "metadata", "labels").get(f"{_KUEUE}queue-name", ""))


def priority_of(job: Object) -> str:
    return str(dig(job, "metadata", "labels").get(f"{_KUEUE}priority-class", ""))


def kept_as(job: Object) -> str:
    """Return "succeeded" or "failed" for a job that `keep_job` has kept, and otherwise ""."""
    return str(dig(job, "metadata", "labels").get(KEPT, ""))


def as_sent(request: Request) -> Object:
    """Return an object with the labels that the job gets, where its manifest's own win."""
    own = request.documents[0] if request.documents else request.placement.patch
    labels = {**of_job(request, "")["labels"], **dig(own, "metadata", "labels")}
    return {"metadata": {"labels": {key: value for key, value in labels.items() if value}}}


def of_children(request: Request) -> Object:
    return {"labels": own_labels(request), "annotations": dict(request.placement.annotations)}


def of_pods(request: Request, name: str) -> Object:
    """Turn Istio off by default: its sidecar breaks the rendezvous, and outlives the program."""
    metadata = of_children(request)
    choice = metadata["labels"].get(ISTIO) or metadata["annotations"].get(ISTIO) or "false"
    metadata["labels"][JOB] = name
    return {part: {**entries, ISTIO: choice} for part, entries in metadata.items()}

"""The labels and annotations of a job, and of what belongs to it."""

from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.request import Request

KEY, RUN, JOB = "kfp-trainjob/key", "kfp-trainjob/run", "kfp-trainjob/job"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
MANAGED_BY = {"app.kubernetes.io/managed-by": "kfp-trainjob"}
ISTIO = "sidecar.istio.io/inject"
_KUEUE = "kueue.x-k8s.io/"


def own_labels(request: Request) -> dict[str, str]:
    """Without Kueue's, which would have it queue the lease, or each pod a second time."""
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


def as_sent(request: Request) -> Object:
    """Return an object with the labels that the job gets, where its manifest's own win."""
    own = request.documents[0] if request.documents else request.placement.patch
    labels = {**of_job(request, "")["labels"], **dig(own, "metadata", "labels")}
    return {"metadata": {"labels": {key: value for key, value in labels.items() if value}}}


def queue_for(request: Request) -> str:
    return queue_of(as_sent(request))


def of_children(request: Request) -> Object:
    return {"labels": own_labels(request), "annotations": dict(request.placement.annotations)}


def of_pods(request: Request, name: str) -> Object:
    """An Istio sidecar breaks the rendezvous, and keeps a finished pod from ending."""
    metadata = of_children(request)
    choice = metadata["labels"].get(ISTIO) or metadata["annotations"].get(ISTIO) or "false"
    metadata["labels"][JOB] = name
    return {part: {**entries, ISTIO: choice} for part, entries in metadata.items()}

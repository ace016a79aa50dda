"""The objects that a request becomes on a cluster."""

from collections.abc import Callable

from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.manifests import adapt
from kfp_trainjob.launcher.preflight import accelerator_use
from kfp_trainjob.launcher.request import Request

# Of the attempt's name. The job comes first, and then the objects that stand beside it.
Build = Callable[[str], list[Object]]


def build(kind: Kind, request: Request, facts: ClusterFacts, name: str) -> list[Object]:
    request = accelerator_use.with_runtime(request, facts)
    job, *beside = (adapt.adapt if request.documents else _own)(kind, request, facts, name)
    return [kind.finished(kind.for_kueue(job) if facts.queues(request) else job), *beside]


def _own(kind: Kind, request: Request, facts: ClusterFacts, name: str) -> list[Object]:
    ours = merge(job_labels.of_job(request, name), {"labels": kind.labels(request)})
    job = {"apiVersion": kind.resource.api_version, "kind": kind.name, "metadata": ours}
    job["spec"] = kind.spec(request, name, facts)
    if request.placement.group is not None and not facts.assigns_ids:
        _share_claim(kind, job, request.placement.group)
    patched = merge(job, {k: v for k, v in request.placement.patch.items() if k != "pod"})
    # Whatever the patch did, the step has to find its job again.
    found_by = {"name": name, "labels": {job_labels.KEY: request.key}}
    return [{**patched, "metadata": merge(patched.get("metadata"), found_by)}]


def _share_claim(kind: Kind, job: Object, group: int) -> None:
    shared = pod_template.sharing(group, has_ssh=kind.name == "MPIJob")
    for template in kind.templates(job):
        spec = template["spec"]
        spec["securityContext"] = {**shared, **spec.get("securityContext", {})}

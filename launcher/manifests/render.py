"""Builds the Kubernetes objects for a request, without calling the cluster."""

from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.manifests import adapt
from kfp_trainjob.launcher.request import Request


def build(kind: Kind, request: Request, facts: ClusterFacts, name: str) -> list[Object]:
    """Return the job of that name, and then the other objects of a user's manifest."""
    request = kind.fit_to_runtime(request, facts)
    job, *others = (adapt.adapt if request.documents else _generate)(kind, request, facts, name)
    return [kind.finalize(job, is_queued=facts.is_queued(request)), *others]


def _generate(kind: Kind, request: Request, facts: ClusterFacts, name: str) -> list[Object]:
    metadata = merge(job_labels.of_job(request, name), {"labels": kind.labels(request)})
    job: Object = {"apiVersion": kind.resource.api_version, "kind": kind.name, "metadata": metadata}
    job["spec"] = kind.spec(request, name, facts)
    if request.placement.group is not None and not facts.assigns_fs_group:
        for pod in (template["spec"] for template in kind.templates(job)):
            shared = pod_template.group_context(request.placement.group, uses_ssh=kind.uses_ssh)
            pod["securityContext"] = shared | pod.get("securityContext", {})
    patched = merge(job, {k: v for k, v in request.placement.patch.items() if k != "pod"})
    # Whatever the patch did, the step has to find its job again.
    found_by = {"name": name, "labels": {job_labels.KEY: request.key}}
    return [{**patched, "metadata": merge(patched.get("metadata"), found_by)}]

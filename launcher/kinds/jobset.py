"""A JobSet, which runs only from a user's manifest."""

import re
from collections.abc import Iterator, Sequence

from kfp_trainjob.launcher.finding import Finding
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, Program, needs_a_cluster
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig, main_container
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.lint import commands
from kfp_trainjob.launcher.lint.document import Document, LintRules
from kfp_trainjob.launcher.request import Request

LABELS = "jobset.sigs.k8s.io"


def completion_index(body: Object) -> int:
    annotations = dig(body, "metadata", "annotations")
    return int(annotations.get("batch.kubernetes.io/job-completion-index", 0))


def _check_rendezvous(document: Document, _: Sequence[Document]) -> Iterator[Finding]:
    """Take the number of nodes from torchrun's command line, since no operator sets it."""
    path = ("template", "spec", "template", "spec", "containers")
    for number, job in enumerate(dig(document.body, "spec", "replicatedJobs")):
        for index, container in enumerate(dig(job, *path)):
            asked = commands.torchrun_options(container).get("nnodes", "").rpartition(":")[2]
            nodes = int(asked) if re.fullmatch(r"\d{1,9}", asked) else 1
            if lost := commands.no_endpoint(container, nodes):
                where = ("spec", "replicatedJobs", number, *path, index, "command")
                yield document.warning(where, *lost)


class JobSet(Kind):
    name, resource = "JobSet", Resource("jobset.x-k8s.io/v1alpha2", "jobsets")
    product, controller, success_condition = "JobSet", "the JobSet controller", "Completed"
    pod_label, needs_manifest = f"{LABELS}/jobset-name", True

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        raise AssertionError("a JobSet comes only from a manifest")

    def templates(self, job: Object) -> Iterator[Object]:
        return (each["template"]["spec"]["template"] for each in job["spec"]["replicatedJobs"])

    def lint_rules(self, document_kind: str) -> LintRules:
        # Its volume claim policies add volumes of any name.
        defaulted = ("spec.failurePolicy.rules.name",)
        return LintRules(_check_rendezvous, added_volumes=None, defaulted_fields=defaulted)

    def local_program(self, request: Request) -> Program:
        raise needs_a_cluster(request, "its pods find each other through the cluster's DNS")

    def pod_count(self, job: Object) -> int:
        """Count only the first replicated job, since the others may wait for it."""
        first = job["spec"]["replicatedJobs"][0]
        return int(first.get("replicas", 1) * first["template"]["spec"].get("parallelism", 1))

    def retries_pods(self, job: Object) -> bool:
        jobs = job["spec"]["replicatedJobs"]
        has_backoff = any(each["template"]["spec"].get("backoffLimit") for each in jobs)
        return has_backoff or bool(dig(job, "spec", "failurePolicy").get("maxRestarts"))

    def pod(self, body: Object, job: Object) -> Pod:
        labels, index = dig(body, "metadata", "labels"), completion_index(body)
        role = labels.get(f"{LABELS}/replicatedjob-name", "")
        replica = labels.get(f"{LABELS}/job-index", "")
        title = f"{role} {index}" if replica in ("", "0") else f"{role} {replica}-{index}"
        container, retried = main_container(body)["name"], self.retries_pods(job)
        return Pod(body, index, container, title=title, is_optional=retried, is_retried=retried)

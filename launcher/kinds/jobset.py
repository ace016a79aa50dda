"""A JobSet that a user brings, and the plain Job that commits what a manifest's pods wrote."""

from collections.abc import Iterator

from kfp_trainjob.launcher.kinds import pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, main_container
from kfp_trainjob.launcher.kube.objects import JOBS, Object, Resource, dig
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.request import Request

JOBSET = "jobset.sigs.k8s.io"


def index_of(body: Object) -> int:
    return int(
        dig(body, "metadata", "annotations").get("batch.kubernetes.io/job-completion-index", 0)
    )


class JobSet(Kind):
    name, resource = "JobSet", Resource("jobset.x-k8s.io/v1alpha2", "jobsets")
    product, controller, succeeded = "JobSet", "the JobSet controller", "Completed"
    pod_label = f"{JOBSET}/jobset-name"
    needs_manifest = True

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        raise AssertionError("a JobSet comes only from a manifest")

    def templates(self, job: Object) -> Iterator[Object]:
        return (each["template"]["spec"]["template"] for each in job["spec"]["replicatedJobs"])

    def pod_count(self, job: Object) -> int:
        """Of its first job, since the others may wait for that one."""
        first = job["spec"]["replicatedJobs"][0]
        return int(first.get("replicas", 1) * first["template"]["spec"].get("parallelism", 1))

    def retries(self, job: Object) -> bool:
        limits = [
            each["template"]["spec"].get("backoffLimit") for each in job["spec"]["replicatedJobs"]
        ]
        return any(limits) or bool(dig(job, "spec", "failurePolicy").get("maxRestarts"))

    def pod(self, body: Object, job: Object) -> Pod:
        labels = dig(body, "metadata", "labels")
        role, replica = (
            labels.get(f"{JOBSET}/{key}", "") for key in ("replicatedjob-name", "job-index")
        )
        title = f"{role} {f'{replica}-' * (replica not in ('', '0'))}{index_of(body)}"
        retried = self.retries(job)
        return Pod(
            body,
            index_of(body),
            main_container(body)["name"],
            title=title,
            is_spare=retried,
            is_retried=retried,
        )


class CommitJob(Kind):
    name, resource = "Job", JOBS
    product, controller, succeeded = "Kubernetes", "its Job controller", "Complete"
    pod_label = "job-name"

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        template = pod_template.template(request, name, "commit", size=pod_template.SMALL)
        template["spec"]["restartPolicy"] = "Never"
        main_container(template)["args"][0] = "commit"
        return {"backoffLimit": 0, "template": template}

    def templates(self, job: Object) -> Iterator[Object]:
        yield job["spec"]["template"]

    def pod_count(self, job: Object) -> int:
        return 1

    def pod(self, body: Object, job: Object) -> Pod:
        return Pod(body, 0, main_container(body)["name"], title="commit")

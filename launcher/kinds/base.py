"""The questions that a kind of job answers, so that one loop can run them all."""

import abc
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from kfp_trainjob.launcher.frameworks import TORCH, Framework
from kfp_trainjob.launcher.kinds import job_labels, trainjob_schema
from kfp_trainjob.launcher.kube.objects import Object, Resource, condition, dig, holds
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.state import Phase, Reason, State


@dataclass
class ClusterFacts:
    """What is known of the cluster. Each is empty where it could not be read."""

    schema: trainjob_schema.TrainJobSchema = trainjob_schema.NEWEST
    runtime_kind: str = "ClusterTrainingRuntime"
    runtime: Object = field(default_factory=dict)
    ray_cluster: Object = field(default_factory=dict)
    assigns_ids: bool = False  # OpenShift gives each pod an fsGroup, and refuses any other.
    has_kueue: bool | None = None  # None where there is no cluster to ask.
    queues_unasked: bool = False  # Kueue takes this job although it names no queue.
    namespace: str = ""

    def queues(self, request: Request) -> bool:
        is_named = bool(job_labels.queue_for(request)) and self.has_kueue is not False
        return is_named or self.queues_unasked

    def command(self, words: str) -> str:
        """Return a command of ours, as a message shows it."""
        return f"`kfp-trainjob {words}{f' -n {self.namespace}' * bool(self.namespace)}`"


class Kind(abc.ABC):
    name: str
    resource: Resource
    product: str  # What an administrator installs.
    controller: str  # What makes its pods.
    pod_label: str  # Holds the job's name on each of its pods.
    succeeded = "Succeeded"  # The type of that condition.
    container = ""  # The name that its operator insists on.
    # For a job that still has pods. In the foreground, its name is not free while they run.
    deletion = "Foreground"
    framework = TORCH
    needs_manifest = False  # It cannot be chosen with `kind=`.
    has_runtime = False  # A runtime supplies the image, unless the job names one.
    completes_torchtune = False  # Its controller completes the command `tune run`.
    expands_env_references = True  # Our bootstrap starts every process that reads `env`.

    def framework_for(self, runtime: str) -> Framework:
        """Return the framework to assume until the runtime of that name has been read."""
        return self.framework

    def image_role(self, framework: Framework, *, is_torchtune: bool = False) -> str:
        """Return the key of its default image in the site's `images`, or "" if it has none."""
        return framework.image_role

    def check_arguments(self, given: Collection[str]) -> None:  # noqa: B027
        """Refuse arguments of `train`, given by name, that cannot be used together."""

    @abc.abstractmethod
    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        """Of a job that runs our bootstrap."""

    @abc.abstractmethod
    def templates(self, job: Object) -> Iterator[Object]:
        """Its own pod templates, to be changed in place. The chief's comes first."""

    @abc.abstractmethod
    def pod_count(self, job: Object) -> int:
        """How many pods must have started for it to count as running."""

    @abc.abstractmethod
    def pod(self, body: Object, job: Object) -> Pod: ...

    def labels(self, request: Request) -> dict[str, str]:
        return {}

    def finished(self, job: Object) -> Object:
        """As it is sent, once a patch or a user's manifest has had its say."""
        return job

    def for_kueue(self, job: Object) -> Object:
        """Return the job without what would keep Kueue from starting it."""
        return job

    def nodes(self, job: Object) -> int:
        return self.pod_count(job)

    def retries(self, job: Object) -> bool:
        """Whether it tries a failed pod again, a limited number of times."""
        return False

    def ending(self, job: Object) -> State | None:
        """None while it has not ended."""
        if holds(job, self.succeeded):
            return State(Phase.SUCCEEDED)
        if not holds(job, "Failed"):
            return None
        failed = condition(job, "Failed")
        seen = f"{failed.get('reason')}: {failed.get('message')}"
        if "deadline" in seen.lower():
            return past_its_deadline(seen)
        name, namespace = job["metadata"]["name"], job["metadata"].get("namespace")
        command = f"kubectl describe {self.name.lower()} {name} -n {namespace}"
        fix = f"Look at its events with `{command}`. keep_job=True keeps it for that."
        return State(
            Phase.FAILED,
            Reason(f"{self.product} reports it failed, and no pod says why", seen, fix),
        )

    def suspension(self, suspended: bool) -> Object:
        """The patch that sets it."""
        return {"spec": {"suspend": suspended}}

    def cannot_suspend(self, job: Object) -> str:
        return ""

    def is_suspended(self, job: Object) -> bool:
        return bool(job["spec"].get("suspend"))

    def pod_selector(self, names: Sequence[str]) -> str:
        return f"{self.pod_label} in ({','.join(names)})"

    def pods_of(self, job: Object) -> str:
        return self.pod_selector([job["metadata"]["name"]])

    def devices(self, job: Object) -> dict[str, str]:
        """Of its largest pod."""
        limits = [
            dig(main_container(template), "resources", "limits") for template in self.templates(job)
        ]
        return max(({k: v for k, v in each.items() if "/" in k} for each in limits), key=len)


def main_container(template: Object, name: str = "") -> Object:
    """The container with that name, or else the first."""
    containers: list[Object] = dig(template, "spec").get("containers") or [{}]
    return next((each for each in containers if each.get("name") == name), containers[0])


def past_its_deadline(seen: str) -> State:
    fix = "Raise it, or use timeout, which leaves out the time in a queue."
    reason = Reason("it passed its activeDeadlineSeconds", seen, fix, is_own=True)
    return State(Phase.FAILED, reason, is_settled=True)

"""The questions that each kind of job answers, so that one lifecycle can run them all."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.frameworks import TORCH, Framework, PodProcess
from kfp_trainjob.launcher.kinds import job_labels, user_pods
from kfp_trainjob.launcher.kube.errors import ignoring
from kfp_trainjob.launcher.kube.objects import Object, Resource, condition, dig, main_container
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.kube.rbac import Permission
from kfp_trainjob.launcher.lint.document import LintRules
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.state import Phase, Reason, State

if TYPE_CHECKING:  # The Kubernetes client is slow to import, and a local run does not need it.
    from kfp_trainjob.launcher.kube.client import Api


@dataclass
class ClusterFacts:
    """What preflight has read from the cluster. A field keeps its default if it was unreadable."""

    namespace: str = ""
    runtime: Object = field(default_factory=dict)  # The Trainer runtime or RayCluster to run on.
    runtime_kind: str = ""
    is_restricted: bool = False  # The namespace enforces Pod Security `restricted`.
    assigns_fs_group: bool = False  # OpenShift gives each pod an fsGroup, and refuses any other.
    has_kueue: bool | None = None  # It is None when there is no cluster to ask.
    is_queued_by_default: bool = False  # Kueue takes this job although it names no queue.

    def is_queued(self, request: Request) -> bool:
        names_a_queue = bool(job_labels.queue_of(job_labels.as_sent(request)))
        return (names_a_queue and self.has_kueue is not False) or self.is_queued_by_default

    def command(self, words: str) -> str:
        """Return a `kfp-trainjob` command for this namespace, quoted for a message."""
        option = f" -n {self.namespace}" if self.namespace else ""
        return f"`kfp-trainjob {words}{option}`"


@dataclass(frozen=True)
class Program:
    """What a user's manifest runs, as far as a local run needs to know."""

    command: list[str]  # It is empty if the image supplies the command.
    container: Object  # The leader's container, for its `env`.
    templates: list[Object]  # The pod templates whose ConfigMap mounts the command sees.
    variables: dict[str, str] = field(default_factory=dict)  # These override the container's.
    procs_per_node: str = ""
    workers: int = 0  # With parameter servers, this replaces the number of nodes.
    parameter_servers: int = 0


class Kind(abc.ABC):
    """Only the preflight methods that take an `Api` make calls. The others are pure functions."""

    name: str
    resource: Resource
    product: str  # What an administrator installs to get this kind.
    controller: str  # What creates its pods.
    pod_label: str  # The label that holds the job's name on each of its pods.
    success_condition = "Succeeded"
    container = ""  # The container name that its operator requires.
    # How an unfinished job is deleted. "Foreground" keeps its name taken while its pods run.
    deletion = "Foreground"
    node_noun = "node"  # What `num_nodes` counts.
    is_single_pod = uses_ssh = False
    framework = TORCH
    needs_manifest = False  # It cannot be chosen with `kind=`.
    has_runtime = False  # A runtime supplies its pods, and the image unless the job names one.
    completes_torchtune = False  # Its controller completes the command `tune run`.
    expands_env_references = True  # Our bootstrap starts every process that reads `env`.
    # The objects that it runs on, by kind: those that a manifest may create, and those that must
    # exist already. Each of the latter comes with the argument of `train` that names it.
    companions: Mapping[str, Resource] = {}
    existing_objects: Mapping[str, tuple[Resource, str]] = {}

    # The arguments of `train`.

    def framework_for(self, runtime: str) -> Framework:
        """Return the framework to assume until the runtime of that name has been read."""
        return self.framework

    def image_role(self, framework: Framework, *, is_torchtune: bool = False) -> str:
        """Return the key of its default image in the site's `images`, or "" if it has none."""
        return framework.image_role

    def check_arguments(self, given: Collection[str]) -> None:  # noqa: B027
        """Refuse arguments of `train`, given by name, that cannot be used together."""

    def describe(self, request: Request) -> str:
        nodes = count(request.num_nodes, self.node_noun)
        if request.documents or not request.framework.is_per_device:
            return nodes
        return f"{nodes} with {count(request.procs, 'process')} each"

    # Preflight.

    def permissions(self, request: Request | None = None) -> list[Permission]:
        """Return the RBAC permissions for this request, or for any request."""
        group, plural = self.resource.group, self.resource.plural
        return [
            Permission(group, plural, ["create", "get", "list", "delete"]),
            Permission(group, plural, ["watch"], "the step polls"),
            Permission(group, plural, ["patch"], "a job cannot be kept or suspended"),
        ]

    def cluster_permissions(self) -> list[Permission]:
        return []

    def discover(self, api: Api) -> Kind | None:
        """Return the adapter for the release that the cluster serves, or None if it has none."""
        with ignoring(404):
            served = api.call("GET", self.resource.root)["resources"]
            return self if any(each["name"] == self.resource.plural for each in served) else None
        return None

    def check_version(self, request: Request) -> Finding:
        return Finding(Level.OK, f"{self.name} is served as {self.resource.api_version}.")

    def find_runtime(self, api: Api, request: Request, facts: ClusterFacts) -> None:  # noqa: B027
        """Record in `facts` the existing object that the job runs on."""

    def find_default_queue(self, api: Api, request: Request, facts: ClusterFacts) -> None:  # noqa: B027
        """Record in `facts` whether Kueue takes the job by default, if that changes the job."""

    def fit_to_runtime(self, request: Request, facts: ClusterFacts) -> Request:
        """Return the request with the settings that its runtime decides."""
        return request

    def check_runtime(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        yield from ()

    def check_settings(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        yield from ()

    def dropped_settings(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        """Yield a warning for each setting that the job is sent without."""
        yield from ()

    # The job that we build.

    @abc.abstractmethod
    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        """Return the spec of a job whose pods run our bootstrap."""

    @abc.abstractmethod
    def templates(self, job: Object) -> Iterator[Object]:
        """Yield the job's own pod templates, the leader's first. Callers change them in place."""

    def labels(self, request: Request) -> dict[str, str]:
        return {}

    def finalize(self, job: Object, *, is_queued: bool) -> Object:
        """Return the job as it is sent, after a patch or a user's manifest has been applied."""
        return job

    # A user's manifest.

    def lint_rules(self, document_kind: str) -> LintRules:
        """Return the rules for the job's own document, or for an object that it runs on."""
        return LintRules()

    def read_manifest(self, request: Request) -> Request:
        """Return the request with the framework that its manifest needs."""
        return request.with_framework(self.framework.name)

    def migrate(self, document: Object) -> None:  # noqa: B027
        """Rewrite, in place, a document for another release into the form of the served one."""

    def adapt(self, job: Object, request: Request, facts: ClusterFacts, name: str) -> None:
        """Add our labels, storage and exit hook to a user's job, in place."""
        for template in self.templates(job):
            container = main_container(template, self.container)
            user_pods.add_labels(template, request, name)
            user_pods.add_storage(template, container, request)
            user_pods.add_exit_hook(container, request)

    # A local run.

    def local_program(self, request: Request) -> Program:
        templates = list(self.templates(request.documents[0]))[:1]
        container = main_container(templates[0], self.container) if templates else {}
        return Program(command_of(container), container, templates)

    def local_processes(self, request: Request) -> list[PodProcess]:
        assert request.framework.layout is not None
        return request.framework.layout(request.num_nodes, request.procs)

    # A job that exists.

    @abc.abstractmethod
    def pod_count(self, job: Object) -> int:
        """Return how many pods must have started for the job to count as running."""

    @abc.abstractmethod
    def pod(self, body: Object, job: Object) -> Pod:
        """Return the pod with its role in the job."""

    def nodes(self, job: Object) -> int:
        return self.pod_count(job)

    def retries_pods(self, job: Object) -> bool:
        """Return whether its controller retries a failed pod, a limited number of times."""
        return False

    def final_state(self, job: Object) -> State | None:
        """Return how the job ended, or None while it has not ended."""
        if condition(job, self.success_condition).get("status") == "True":
            return State(Phase.SUCCEEDED)
        if (failed := condition(job, "Failed")).get("status") != "True":
            return None
        evidence = f"{failed.get('reason')}: {failed.get('message')}"
        if "deadline" in evidence.lower():
            return deadline_exceeded(evidence)
        name, namespace = job["metadata"]["name"], job["metadata"].get("namespace")
        command = f"kubectl describe {self.name.lower()} {name} -n {namespace}"
        fix = f"Look at its events with `{command}`. Set keep_job=True to keep the job for that."
        cause = f"{self.product} reports it failed, and no pod says why"
        return State(Phase.FAILED, Reason(cause, evidence, fix))

    def suspend_patch(self, suspended: bool) -> Object:
        return {"spec": {"suspend": suspended}}

    def why_not_suspendable(self, job: Object) -> str:
        return ""

    def is_suspended(self, job: Object) -> bool:
        return bool(job["spec"].get("suspend"))

    def pod_label_of(self, job: Object) -> str:
        return self.pod_label

    def selector_for(self, job: Object) -> str:
        return f"{self.pod_label_of(job)} in ({job['metadata']['name']})"

    def devices(self, job: Object) -> dict[str, str]:
        """Return the devices of the pod that asks for the most kinds of device."""
        limits = (dig(main_container(each), "resources", "limits") for each in self.templates(job))
        return max(map(accelerators.devices, limits), key=len, default={})


def command_of(container: Object) -> list[str]:
    return [*container["command"], *container.get("args", [])] if container.get("command") else []


def needs_a_cluster(request: Request, why: str) -> UsageError:
    fix = "Pass --cluster, or compile the pipeline and run it on KFP."
    return UsageError(f"{request.spec.manifest} cannot run on this computer: {why}.", fix=fix)


def deadline_exceeded(evidence: str) -> State:
    fix = "Raise it, or use timeout, which does not count the time in a queue."
    reason = Reason("it passed its activeDeadlineSeconds", evidence, fix, is_program_fault=True)
    return State(Phase.FAILED, reason, is_final=True)

"""The adapter for a TrainJob. The other modules of this package hold its longer answers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.frameworks import Framework
from kfp_trainjob.launcher.kinds import jobset
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, Program, command_of
from kfp_trainjob.launcher.kinds.trainjob import lint, manifest, preflight, runtimes, schemas, spec
from kfp_trainjob.launcher.kinds.trainjob.overrides import read as read_layers
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER, LAUNCHER, TRAINJOBS
from kfp_trainjob.launcher.kube.errors import ignoring
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.kube.rbac import Permission
from kfp_trainjob.launcher.lint.document import LintRules
from kfp_trainjob.launcher.request import Request

if TYPE_CHECKING:
    from kfp_trainjob.launcher.kube.client import Api


class TrainJob(Kind):
    name, resource, success_condition = "TrainJob", TRAINJOBS, "Complete"
    product, controller = "Kubeflow Trainer v2", "the Trainer and JobSet controllers"
    pod_label = jobset.JobSet.pod_label
    deletion = "Background"  # Trainer recreates a job's children for as long as the job exists.
    has_runtime = completes_torchtune = True
    companions = runtimes.KINDS

    def __init__(self, schema: schemas.Schema = schemas.NEWEST) -> None:
        self.schema = schema

    def framework_for(self, runtime: str) -> Framework:
        name = runtimes.assumed_framework(runtime)
        return frameworks.get(name) if name in frameworks.OF_RUNTIMES else self.framework

    def image_role(self, framework: Framework, *, is_torchtune: bool = False) -> str:
        return framework.image_role if framework is frameworks.TORCH and not is_torchtune else ""

    def permissions(self, request: Request | None = None) -> list[Permission]:
        loss = "a namespaced runtime is not found"
        own = Permission(TRAINJOBS.group, "trainingruntimes", ["get", "list"], loss)
        return [*super().permissions(), own]

    def cluster_permissions(self) -> list[Permission]:
        loss = "cluster runtimes are not checked"
        return [Permission(TRAINJOBS.group, "clustertrainingruntimes", ["get", "list"], loss)]

    def discover(self, api: Api) -> Kind | None:
        with ignoring(404):
            return TrainJob(schemas.read(api.call("GET", f"/openapi/v3{TRAINJOBS.root}")))
        return None

    def check_version(self, request: Request) -> Finding:
        return Finding(Level.OK, f"Kubeflow Trainer has the schema of {self.schema.release}.")

    def find_runtime(self, api: Api, request: Request, facts: ClusterFacts) -> None:
        facts.runtime = preflight.runtime_in_manifest(request)
        if not facts.runtime:
            preflight.find_runtime(api, preflight.runtime_name(request), facts)

    def find_default_queue(self, api: Api, request: Request, facts: ClusterFacts) -> None:
        """Create a job in a dry run, and see whether Kueue's webhook suspends it."""
        matters = preflight.requested_grace(request) or not self.schema.has_pod_metadata
        if not facts.has_kueue or facts.is_queued(request) or not matters:
            return
        given = request.documents[0]["spec"] if request.documents else {}
        probe: Object = {"apiVersion": TRAINJOBS.api_version, "kind": self.name}
        probe["metadata"] = {"generateName": "kfp-trainjob-"}
        reference = given.get("runtimeRef", spec.runtime_reference(request, facts))
        probe["spec"] = {"runtimeRef": reference}
        # Without an answer, a shorter grace period costs less than a job that never starts.
        facts.is_queued_by_default = self.schema.has_pod_metadata
        with ignoring(400, 403, 422):
            admitted = api.call("POST", api.path(TRAINJOBS), {"dryRun": "All"}, probe)
            facts.is_queued_by_default = self.is_suspended(admitted)

    def fit_to_runtime(self, request: Request, facts: ClusterFacts) -> Request:
        request = preflight.with_framework(request, facts.runtime)
        return preflight.with_devices(request, facts.runtime, self.schema)

    def check_runtime(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        if not request.documents:
            request = preflight.with_framework(request, facts.runtime)
            yield from preflight.check_runtime(request, facts, self.schema)

    def check_settings(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        return preflight.check_settings(request, facts, self.schema)

    def dropped_settings(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        return preflight.dropped_grace(request, facts)

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        return spec.build(request, name, facts, self.schema)

    def templates(self, job: Object) -> Iterator[Object]:
        return iter(())  # The pod templates belong to the runtime.

    def finalize(self, job: Object, *, is_queued: bool) -> Object:
        fields = spec.without_grace(job["spec"]) if is_queued else job["spec"]
        return {**job, "spec": spec.without_empties(fields)}

    def lint_rules(self, document_kind: str) -> LintRules:
        return lint.JOB_RULES if document_kind == self.name else lint.RUNTIME_RULES

    def read_manifest(self, request: Request) -> Request:
        name, own = preflight.runtime_name(request), preflight.runtime_in_manifest(request)
        request = request.with_framework(runtimes.assumed_framework(name))
        request = replace(request, has_assumed_framework=True)
        # On a cluster, a runtime that is not in the file is read during preflight.
        is_read_later = request.spec.in_pod and not own
        return request if is_read_later else preflight.with_framework(request, own)

    def migrate(self, document: Object) -> None:
        manifest.migrate(document, self.schema)

    def adapt(self, job: Object, request: Request, facts: ClusterFacts, name: str) -> None:
        manifest.adapt(job["spec"], request, facts.runtime, self.schema, name)

    def local_program(self, request: Request) -> Program:
        given, runtime = request.documents[0]["spec"], preflight.runtime_in_manifest(request)
        layers = [dig(layer, CONTAINER) for layer in read_layers(given)[0]]
        container = runtimes.node_container(runtime) | dig(given, "trainer")
        templates = [runtimes.node_template(runtime), *layers]
        procs = str(container.get("numProcPerNode") or "")
        return Program(command_of(container), container, templates, procs_per_node=procs)

    def pod_count(self, job: Object) -> int:
        return int(dig(job, "spec", "trainer").get("numNodes", 1))

    def devices(self, job: Object) -> dict[str, str]:
        return accelerators.devices(dig(job, "spec", "trainer", "resourcesPerNode", "limits"))

    def pod(self, body: Object, job: Object) -> Pod:
        role = dig(body, "metadata", "labels").get(f"{jobset.LABELS}/replicatedjob-name", CONTAINER)
        names = [container["name"] for container in body["spec"]["containers"]]
        own = next((name for name in (role, CONTAINER) if name in names), names[0])
        if role == LAUNCHER:
            return Pod(body, 0, own, title=role, is_leader=True)
        initializer = "" if role == CONTAINER else role
        return Pod(body, jobset.completion_index(body), own, initializer=initializer)

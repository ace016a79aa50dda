"""The adapter for a RayJob, which runs on a RayCluster of its own or on an existing one."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from kfp_trainjob.contract import env, job_spec
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.finding import Finding
from kfp_trainjob.launcher.kinds import job_labels, pod_template, user_pods
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, Program, deadline_exceeded
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.rayjob import lint, ray_cluster
from kfp_trainjob.launcher.kinds.rayjob.ray_cluster import CLUSTERS, head_image
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig, main_container
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.kube.rbac import Permission
from kfp_trainjob.launcher.lint.document import LintRules
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.state import Phase, Reason, State

if TYPE_CHECKING:
    from kfp_trainjob.launcher.kube.client import Api

_SUBMITTER = "ray-job-submitter"
_CLUSTER_LABEL = "ray.io/cluster"
# This delay matters only for a kept job, whose logs must be read before its cluster goes.
_SHUTDOWN_SECONDS = 30


class RayJob(Kind):
    name, resource = "RayJob", Resource("ray.io/v1", "rayjobs")
    product, controller = "KubeRay", "the KubeRay operator"
    pod_label = job_labels.JOB  # KubeRay's labels name the cluster, which each suspension replaces.
    framework, node_noun = frameworks.RAY, "worker"
    expands_env_references = False
    existing_objects = {"RayCluster": (CLUSTERS, "ray_cluster")}  # noqa: RUF012

    def check_arguments(self, given: Collection[str]) -> None:
        fixed = ("queue", "gang", "mounts", "secret_env", "resources_per_node")
        if "ray_cluster" in given and (name := next((n for n in fixed if n in given), None)):
            message = f"{name} cannot change an existing RayCluster."
            raise UsageError(message, fix=f"Remove either {name} or ray_cluster.")

    def describe(self, request: Request) -> str:
        if request.placement.ray_cluster and request.spec.in_pod:
            return f"on the RayCluster {request.placement.ray_cluster}"
        return super().describe(request)

    def permissions(self, request: Request | None = None) -> list[Permission]:
        if request and not request.placement.ray_cluster:
            return super().permissions()
        loss = "an existing RayCluster is not checked"
        return [*super().permissions(), Permission(CLUSTERS.group, CLUSTERS.plural, ["get"], loss)]

    def find_runtime(self, api: Api, request: Request, facts: ClusterFacts) -> None:
        selector = dig(request.documents[0], "spec", "clusterSelector") if request.documents else {}
        if name := selector.get(_CLUSTER_LABEL, request.placement.ray_cluster):
            facts.runtime = api.get(CLUSTERS, name) or {}
            if not facts.runtime:
                raise UsageError(
                    f"There is no RayCluster {name!r} in the namespace {api.namespace}.",
                    fix="Correct its name, or remove it so that the job gets a cluster of its own.",
                )

    def check_runtime(self, request: Request, facts: ClusterFacts) -> Iterator[Finding]:
        if facts.runtime:
            yield ray_cluster.check_storage(request, facts.runtime)

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        if request.placement.ray_cluster:
            return _spec_on_existing_cluster(request, name, facts)
        head = pod_template.template(request, name, "ray-head", devices=False, runs_bootstrap=False)
        worker = pod_template.template(request, name, "ray-worker", runs_bootstrap=False)
        count = dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], request.num_nodes)
        return {
            "entrypoint": " ".join([*pod_template.COMMAND, request.spec.mode, env.JOB_MOUNT]),
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": _SHUTDOWN_SECONDS,
            "submitterPodTemplate": _submitter(request, name, request.spec.image),
            "rayClusterSpec": {
                # The head runs only the driver, so that the training lands on the workers.
                "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": head},
                "workerGroupSpecs": [
                    {"groupName": "workers", **count, "rayStartParams": {}, "template": worker}
                ],
            },
        }

    def labels(self, request: Request) -> dict[str, str]:
        labels = {"ray.io/gang-scheduling-enabled": "true"}
        if queue := request.placement.annotations.get(job_labels.VOLCANO_QUEUE):
            labels["volcano.sh/queue-name"] = queue
        return labels if request.placement.gang else {}

    def templates(self, job: Object) -> Iterator[Object]:
        cluster = dig(job, "spec", "rayClusterSpec")
        groups = [cluster.get("headGroupSpec"), *cluster.get("workerGroupSpecs", [])]
        return (group["template"] for group in groups if group)

    def lint_rules(self, document_kind: str) -> LintRules:
        return lint.JOB_RULES if document_kind == self.name else lint.CLUSTER_RULES

    def adapt(self, job: Object, request: Request, facts: ClusterFacts, name: str) -> None:
        super().adapt(job, request, facts, name)
        spec = job["spec"]
        if _has_submitter(job):
            image = head_image(spec.get("rayClusterSpec") or dig(facts.runtime, "spec"))
            if image and "submitterPodTemplate" not in spec:
                spec["submitterPodTemplate"] = _submitter(request, name, image)
            if "submitterPodTemplate" in spec:
                user_pods.add_labels(spec["submitterPodTemplate"], request, name)
        if "rayClusterSpec" not in spec:
            # Nothing can be mounted on an existing cluster, so the job is told where its mount is.
            uri = request.spec.output_uri.replace("pvc://", f"{env.PVC_MOUNTS}/", 1)
            values = {**request.env, env.OUTPUT_URI: uri}
            values[env.PARAMS] = json.dumps(request.spec.params)
            if _has_submitter(job):
                values = ray_cluster.escape_for_shell(values, dig(spec, "submitterPodTemplate"))
            merged = merge(ray_cluster.runtime_env(spec), {"env_vars": values})
            spec["runtimeEnvYAML"] = json.dumps(merged)

    def local_program(self, request: Request) -> Program:
        spec = request.documents[0]["spec"]
        command = ["sh", "-c", spec["entrypoint"]] if spec.get("entrypoint") else []
        given = dig(ray_cluster.runtime_env(spec), "env_vars")
        variables = {name: str(value) for name, value in given.items()}
        return replace(super().local_program(request), command=command, variables=variables)

    def nodes(self, job: Object) -> int:
        cluster = dig(job, "spec", "rayClusterSpec")
        size = "minReplicas" if cluster.get("enableInTreeAutoscaling") else "replicas"
        return sum(group.get(size, 0) for group in cluster.get("workerGroupSpecs", []))

    def pod_count(self, job: Object) -> int:
        submitters, heads = int(_has_submitter(job)), int("rayClusterSpec" in job["spec"])
        return submitters + heads + self.nodes(job) if _is_ours(job) else submitters

    def why_not_suspendable(self, job: Object) -> str:
        """KubeRay would mark such a job as invalid, and fail it."""
        if job["spec"].get("shutdownAfterJobFinishes") and "clusterSelector" not in job["spec"]:
            return ""
        return "that needs a cluster of its own, and shutdownAfterJobFinishes"

    def pod_label_of(self, job: Object) -> str:
        return self.pod_label if _is_ours(job) else "job-name"

    def pod(self, body: Object, job: Object) -> Pod:
        role = dig(body, "metadata", "labels").get("ray.io/node-type", "driver")
        # In SidecarMode the submitter, which has the job's log, is a container of the head.
        container = main_container(body, _SUBMITTER)["name"]
        if role != "worker":
            return Pod(body, 0, container, title=role, is_retried=True)
        title = f"worker {body['metadata']['name'].rpartition('-')[2]}"
        return Pod(body, 1, container, title=title, is_optional=True, is_retried=True)

    def retries_pods(self, job: Object) -> bool:
        """KubeRay restarts Ray's pods, so only the job's status says whether the work failed."""
        return True

    def final_state(self, job: Object) -> State | None:
        status = dig(job, "status")
        stage, outcome = status.get("jobDeploymentStatus"), status.get("jobStatus")
        if stage not in ("Complete", "Failed", "ValidationFailed"):
            return None
        if stage == "Complete" and outcome == "SUCCEEDED":
            return State(Phase.SUCCEEDED)
        message = status.get("message", "")
        evidence = ": ".join(filter(None, [status.get("reason"), message]))
        if status.get("reason") == "DeadlineExceeded":
            return deadline_exceeded(evidence)
        if ended := re.search(r"failed with exit code (-?\d+)", message):
            output = message.partition("\n")[2]
            failure = Failure(0, int(ended[1]), 0, evidence=output, part="the driver")
            return State(Phase.FAILED, failures=[failure], is_final=True)
        if outcome == "STOPPED":
            cause, fix = "someone stopped its Ray job", "Retry the run if that was not intended."
        elif stage == "ValidationFailed":
            cause, fix = "its operator finds it invalid", "Correct what the operator names."
        else:
            reason = Reason("KubeRay reports it failed", evidence, "See the job's logs.")
            return State(Phase.FAILED, reason)
        return State(Phase.FAILED, Reason(cause, evidence, fix), is_final=True)


def _spec_on_existing_cluster(request: Request, name: str, facts: ClusterFacts) -> Object:
    """The cluster's pods cannot mount our files, so the submitter uploads them as `working_dir`."""
    image = request.spec.image or head_image(dig(facts.runtime, "spec"))
    if not image:
        message = f"The image of the RayCluster {request.placement.ray_cluster} is not known here."
        raise UsageError(message, fix="Give it as image=, for the pod that submits the job.")
    submitter = _submitter(request, name, image)
    submitter["spec"]["volumes"] = [{"name": "job", "configMap": {"name": name}}]
    main_container(submitter)["volumeMounts"] = [{"name": "job", "mountPath": env.JOB_MOUNT}]
    variables = ray_cluster.escape_for_shell({**request.placement.env, **request.env}, submitter)
    return {
        "entrypoint": f"python3 {job_spec.LIBRARY_FILE} {request.spec.mode} .",
        "runtimeEnvYAML": json.dumps({"working_dir": env.JOB_MOUNT, "env_vars": variables}),
        "clusterSelector": {_CLUSTER_LABEL: request.placement.ray_cluster},
        "submitterPodTemplate": submitter,
    }


def _submitter(request: Request, name: str, image: str) -> Object:
    """Return a pod template like KubeRay's default one, with our labels added."""
    resources = pod_template.requests_and_limits(pod_template.SMALL)
    container = {"name": _SUBMITTER, "image": image, "resources": resources}
    spec = {**pod_template.scheduling(request), "restartPolicy": "Never", "containers": [container]}
    return {"metadata": job_labels.of_pods(request, name), "spec": spec}


def _has_submitter(job: Object) -> bool:
    return bool(job["spec"].get("submissionMode", "K8sJobMode") == "K8sJobMode")


def _is_ours(job: Object) -> bool:
    return job_labels.KEY in dig(job, "metadata", "labels")

"""KubeRay's RayJob, on a cluster of its own or on one that exists."""

import json
import re
from collections.abc import Collection, Iterator, Mapping

from kfp_trainjob.contract import env, job_spec
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, main_container, past_its_deadline
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.state import Phase, Reason, State

CLUSTERS = Resource("ray.io/v1", "rayclusters")
SUBMITTER = "ray-job-submitter"
CLUSTER_LABEL = "ray.io/cluster"
# The step deletes the job sooner. This is for one that is kept, once its logs have been read.
_SHUTDOWN_SECONDS = 30
_SIGNS = {"$": "KFP_TRAINJOB_DOLLAR", "`": "KFP_TRAINJOB_BACKTICK"}


class RayJob(Kind):
    name, resource = "RayJob", Resource("ray.io/v1", "rayjobs")
    product, controller = "KubeRay", "the KubeRay operator"
    # KubeRay's own labels name the cluster, which is new after each suspension.
    pod_label = job_labels.JOB
    framework, expands_env_references = frameworks.RAY, False

    def check_arguments(self, given: Collection[str]) -> None:
        fixed = ("queue", "gang", "mounts", "secret_env", "resources_per_node")
        if "ray_cluster" in given and (name := next((n for n in fixed if n in given), None)):
            raise UsageError(
                f"{name} cannot change a RayCluster that exists.", fix="Remove it, or ray_cluster."
            )

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        if request.placement.ray_cluster:
            return self._on_existing(request, name, facts)
        head = pod_template.template(request, name, "ray-head", devices=False, starts=False)
        worker = pod_template.template(request, name, "ray-worker", starts=False)
        count = dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], request.num_nodes)
        return {
            "entrypoint": " ".join([*pod_template.COMMAND, request.spec.mode, env.JOB_MOUNT]),
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": _SHUTDOWN_SECONDS,
            "submitterPodTemplate": self.submitter(request, name, request.spec.image),
            "rayClusterSpec": {
                # The head runs the driver alone, so that the training lands on the workers.
                "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": head},
                "workerGroupSpecs": [
                    {"groupName": "workers", **count, "rayStartParams": {}, "template": worker}
                ],
            },
        }

    def _on_existing(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        """Its pods cannot mount our files, so the submitter sends them as the working folder."""
        image = request.spec.image or head_image(dig(facts.ray_cluster, "spec"))
        if not image:
            raise UsageError(
                f"The image of the RayCluster {request.placement.ray_cluster} is not known here.",
                fix="Give it as image=, for the pod that submits the job.",
            )
        submitter = self.submitter(request, name, image)
        submitter["spec"]["volumes"] = [{"name": "job", "configMap": {"name": name}}]
        main_container(submitter)["volumeMounts"] = [{"name": "job", "mountPath": env.JOB_MOUNT}]
        variables = past_the_shell({**request.placement.env, **request.env}, submitter)
        return {
            "entrypoint": f"python3 {job_spec.LIBRARY_FILE} {request.spec.mode} .",
            "runtimeEnvYAML": json.dumps({"working_dir": env.JOB_MOUNT, "env_vars": variables}),
            "clusterSelector": {CLUSTER_LABEL: request.placement.ray_cluster},
            "submitterPodTemplate": submitter,
        }

    def submitter(self, request: Request, name: str, image: str) -> Object:
        """As KubeRay's default, which would lack our label."""
        container = {
            "name": SUBMITTER,
            "image": image,
            "resources": pod_template.exactly(pod_template.SMALL),
        }
        spec = {
            **pod_template.scheduling(request),
            "restartPolicy": "Never",
            "containers": [container],
        }
        return {"metadata": job_labels.of_pods(request, name), "spec": spec}

    def labels(self, request: Request) -> dict[str, str]:
        if not request.placement.gang:
            return {}
        queue = request.placement.annotations.get(job_labels.VOLCANO_QUEUE)
        return {"ray.io/gang-scheduling-enabled": "true"} | (
            {"volcano.sh/queue-name": queue} if queue else {}
        )

    def templates(self, job: Object) -> Iterator[Object]:
        cluster = dig(job, "spec", "rayClusterSpec")
        for group in filter(
            None, [cluster.get("headGroupSpec"), *cluster.get("workerGroupSpecs", [])]
        ):
            yield group["template"]

    def devices(self, job: Object) -> dict[str, str]:
        return super().devices(job) if "rayClusterSpec" in job["spec"] else {}

    def nodes(self, job: Object) -> int:
        cluster = dig(job, "spec", "rayClusterSpec")
        size = "minReplicas" if cluster.get("enableInTreeAutoscaling") else "replicas"
        return sum(group.get(size, 0) for group in cluster.get("workerGroupSpecs", []))

    def pod_count(self, job: Object) -> int:
        submitters = int(job["spec"].get("submissionMode", "K8sJobMode") == "K8sJobMode")
        if not _is_labelled(job):
            return submitters
        return submitters + ("rayClusterSpec" in job["spec"]) + self.nodes(job)

    def cannot_suspend(self, job: Object) -> str:
        """KubeRay would take the job for invalid, and fail it."""
        is_own = (
            job["spec"].get("shutdownAfterJobFinishes") and "clusterSelector" not in job["spec"]
        )
        return "" if is_own else "that needs a cluster of its own, and shutdownAfterJobFinishes"

    def pods_of(self, job: Object) -> str:
        return super().pods_of(job) if _is_labelled(job) else f"job-name={job['metadata']['name']}"

    def pod(self, body: Object, job: Object) -> Pod:
        role = dig(body, "metadata", "labels").get("ray.io/node-type", "driver")
        container = main_container(body, SUBMITTER)[
            "name"
        ]  # In SidecarMode, the head has the job's log.
        if role != "worker":
            return Pod(body, 0, container, title=role, is_retried=True)
        title = f"worker {body['metadata']['name'].rpartition('-')[2]}"
        return Pod(body, 1, container, title=title, is_spare=True, is_retried=True)

    def retries(self, job: Object) -> bool:
        """Its pods hold Ray, which KubeRay starts again. Only the status tells of the work."""
        return True

    def ending(self, job: Object) -> State | None:
        status = dig(job, "status")
        stage, outcome = status.get("jobDeploymentStatus"), status.get("jobStatus")
        if stage not in ("Complete", "Failed", "ValidationFailed"):
            return None
        if stage == "Complete" and outcome == "SUCCEEDED":
            return State(Phase.SUCCEEDED)
        message = status.get("message", "")
        seen = ": ".join(filter(None, [status.get("reason"), message]))
        if status.get("reason") == "DeadlineExceeded":
            return past_its_deadline(seen)
        if ended := re.search(r"failed with exit code (-?\d+)", message):
            failure = Failure(
                0, int(ended[1]), 0, evidence=message.partition("\n")[2], part="the driver"
            )
            return State(Phase.FAILED, failures=[failure], is_settled=True)
        if outcome == "STOPPED":
            reason = Reason(
                "someone stopped its Ray job", seen, "Retry the run if that was not meant."
            )
        elif stage == "ValidationFailed":
            reason = Reason("its operator finds it invalid", seen, "Correct that.")
        else:
            return State(
                Phase.FAILED, Reason("KubeRay reports it failed", seen, "See the logs above.")
            )
        return State(Phase.FAILED, reason, is_settled=True)


def past_the_shell(variables: Mapping[str, str], submitter: Object) -> dict[str, str]:
    """Return values that reach Ray unchanged, and give the submitter what they need for that.

    KubeRay puts them between double quotes in a bash script, and doubles every backslash. So a
    character that bash acts on can come only from a variable, whose value bash leaves alone.
    """
    container = main_container(submitter)
    used = {sign: name for sign, name in _SIGNS.items() if sign in "".join(variables.values())}
    if not used or container.get("command"):
        return dict(variables)
    if not container:
        name = next(name for name, value in variables.items() if used.keys() & set(value))
        raise UsageError(
            f"KubeRay's shell would change the $ or ` in {name}.",
            fix="Give the manifest a submitterPodTemplate, through which the value can travel.",
        )
    own = [{"name": name, "value": pod_template.literal(sign)} for sign, name in used.items()]
    container["env"] = [*container.get("env", []), *own]
    table = {ord(sign): f"${{{name}}}" for sign, name in used.items()}
    return {name: value.translate(table) for name, value in variables.items()}


def head_image(cluster: Object) -> str:
    return str(main_container(dig(cluster, "headGroupSpec", "template")).get("image", ""))


def _is_labelled(job: Object) -> bool:
    return job_labels.KEY in dig(job, "metadata", "labels")

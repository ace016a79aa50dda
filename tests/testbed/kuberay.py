"""Stands in for the KubeRay operator: a RayJob to its cluster, its submitter and its status.

No Ray runs here. The cluster's pods only sleep, and the submitter runs the entrypoint itself, with
the head's variables and volumes, where the real one would hand it to the head.
"""

import copy
import json
import shlex
import uuid

import yaml

from testbed.loop import Controller, held, owned_by

ROOT = "/apis/ray.io/v1"
_FINALIZER = "ray.io/rayjob-finalizer"
_SLEEP = ["sh", "-c", 'trap "exit 0" TERM; sleep 3600 & wait']
_WITH_VARIABLES = (
    'import json, os, sys; os.environ.update(json.loads(sys.argv[1])["env_vars"]); '
    "os.execvp(sys.argv[2], sys.argv[2:])"
)


class KubeRay(Controller):
    watched = (f"{ROOT}/rayjobs", "/api/v1/pods", "/apis/batch/v1/jobs")

    def __init__(self, api, kueue=None):
        super().__init__(api)
        self._kueue = kueue
        self.stopped = set()  # The jobs that someone has stopped with `ray job stop`.

    def reconcile(self):
        for job in self.api.items(self.watched[0]):
            meta = job["metadata"]
            path = f"{ROOT}/namespaces/{meta['namespace']}/rayjobs/{meta['name']}"
            others = [each for each in meta.get("finalizers", []) if each != _FINALIZER]
            wanted = others if "deletionTimestamp" in meta else [*others, _FINALIZER]
            if wanted != meta.get("finalizers", []):
                version = {"resourceVersion": meta["resourceVersion"]}
                self.api.patch(path, {"metadata": {"finalizers": wanted, **version}})
            elif "deletionTimestamp" not in meta and (status := self._sync(path, job)):
                self.api.patch(f"{path}/status", {"status": status})

    def _sync(self, path, job):
        """Returns the change to its status."""
        name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
        status = job.get("status", {})
        stage, clusters = status.get("jobDeploymentStatus"), f"{ROOT}/namespaces/{namespace}"
        cluster_path = f"{clusters}/rayclusters/{status.get('rayClusterName')}"
        submitter_path = f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}"
        if stage in ("Complete", "Failed", "ValidationFailed"):
            return None
        spec = (self._kueue.admit(path, job) if self._kueue else job)["spec"]
        existing = spec.get("clusterSelector", {}).get("ray.io/cluster")
        if spec.get("suspend"):
            if existing or not spec.get("shutdownAfterJobFinishes"):
                return {"jobDeploymentStatus": "ValidationFailed", "reason": "ValidationFailed"}
            self.api.delete(cluster_path)
            self.api.delete(submitter_path)
            return stage != "Suspended" and {"jobDeploymentStatus": "Suspended"}
        if stage in (None, "Suspended"):
            own = existing or f"{name}-{uuid.uuid4().hex[:5]}"
            return {"jobDeploymentStatus": "Initializing", "rayClusterName": own}
        cluster = self.api.get(cluster_path) or self._create_cluster(job)
        if not existing and not self._has_its_pods(cluster):
            return None
        submitter = self.api.get(submitter_path)
        if submitter is None:
            self.api.create(submitter_path.rpartition("/")[0], _submitter(job, cluster))
            return {"jobDeploymentStatus": "Running", "jobStatus": "RUNNING"}
        if name in self.stopped:
            return {"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED"}
        if "Complete" in held(submitter):
            return {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}
        return "Failed" in held(submitter) and self._failure(namespace, name)

    def _failure(self, namespace, name):
        core = f"/api/v1/namespaces/{namespace}/pods"
        (pod,) = self.api.items(core, labelSelector=f"job-name={name}")
        code = pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
        log = self.api.request("GET", f"{core}/{pod['metadata']['name']}/log").text[-20000:]
        message = f"Job entrypoint command failed with exit code {code}, last available logs "
        message += f"(truncated to 20,000 chars):\n{log}"
        failed = {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED"}
        return {**failed, "reason": "AppFailed", "message": message}

    def _create_cluster(self, job):
        meta = {"name": job["status"]["rayClusterName"], "ownerReferences": owned_by(job)}
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": meta}
        path = f"{ROOT}/namespaces/{job['metadata']['namespace']}/rayclusters"
        return self.api.create(path, {**cluster, "spec": job["spec"]["rayClusterSpec"]})

    def _has_its_pods(self, cluster):
        name, spec = cluster["metadata"]["name"], cluster["spec"]
        core = f"/api/v1/namespaces/{cluster['metadata']['namespace']}/pods"
        pods = self.api.items(core, labelSelector=f"ray.io/cluster={name}")
        is_ready = all(pod["status"].get("phase") == "Running" for pod in pods)
        for group in [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]:
            role, title = ("worker" if "groupName" in group else "head"), group.get("groupName")
            labels = {"cluster": name, "node-type": role, "group": title or "headgroup"}
            labels = {f"ray.io/{key}": value for key, value in labels.items()}
            present = sum(labels.items() <= pod["metadata"]["labels"].items() for pod in pods)
            for _ in range(group.get("replicas", 1) - present):
                pod, is_ready = copy.deepcopy(group["template"]), False
                meta = pod.setdefault("metadata", {})
                meta["generateName"] = "-".join(filter(None, [name, title, role, ""])) + "-"
                meta |= {"labels": meta.get("labels", {}) | labels}
                meta["ownerReferences"] = owned_by(cluster)
                pod["spec"]["containers"][0] |= {"command": _SLEEP, "args": []}
                self.api.create(core, pod)
        return is_ready


def _submitter(job, cluster):
    spec, head = job["spec"], cluster["spec"]["headGroupSpec"]["template"]["spec"]
    default = {"name": "ray-job-submitter", "image": head["containers"][0]["image"]}
    template = copy.deepcopy(spec.get("submitterPodTemplate", {"spec": {"containers": [default]}}))
    pod, runtime = template["spec"], yaml.safe_load(spec.get("runtimeEnvYAML", "{}"))
    container = pod["containers"][0]
    container["env"] = [*head["containers"][0].get("env", []), *container.get("env", [])]
    container.setdefault("volumeMounts", []).extend(head["containers"][0].get("volumeMounts", []))
    pod.setdefault("volumes", []).extend(head.get("volumes", []))
    script = f"cd {runtime.get('working_dir', '/')}; exec {spec['entrypoint']}"
    command = shlex.join(["sh", "-c", script]).replace("$", "$$")
    if "env_vars" in runtime:
        # KubeRay quotes the JSON for Go and hands it to bash, in a container's arguments.
        command = f"python3 -c '{_WITH_VARIABLES}' {json.dumps(json.dumps(runtime))} {command}"
    container["command"], pod["restartPolicy"] = ["bash", "-ce", "--", f"exec {command}"], "Never"
    meta = {"name": job["metadata"]["name"], "ownerReferences": owned_by(job)}
    return {"metadata": meta, "spec": {"backoffLimit": 0, "template": template}}

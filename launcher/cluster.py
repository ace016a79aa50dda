"""The Kubernetes backend: a TrainJob, the ConfigMap with its code, and the lease that owns both."""

import base64
from dataclasses import replace

from kfp_trainjob.contract import job
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job import Failure
from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher import library
from kfp_trainjob.launcher.api import CONFIG_MAPS, PODS, Api, ApiError, Object, Resource, ignoring
from kfp_trainjob.launcher.kinds import trainjob
from kfp_trainjob.launcher.lease import Lease
from kfp_trainjob.launcher.logs import Logs
from kfp_trainjob.launcher.pods import Pod
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.run import Phase, State, log_line
from kfp_trainjob.launcher.watch import Watch

TRAIN_JOBS = Resource(trainjob.API_VERSION, trainjob.PLURAL)
RUNTIMES = Resource(trainjob.API_VERSION, "trainingruntimes")


class ClusterJob:
    def __init__(self, request: Request) -> None:
        self.name, self._request = f"{request.key}-0", request
        self._api = Api(request.placement.namespace)
        self._labels = {"app.kubernetes.io/managed-by": "kfp-trainjob", **request.placement.labels}
        self._lease = Lease(self._api, request.key, request.placement.lease_seconds, self._labels)
        self._logs = Logs(self._api, log_line)
        self._watches: list[Watch] = []
        self._failures: dict[str, Failure] = {}
        self._created = False

    def start(self) -> None:
        api, request = self._api, self._request
        schema = self._schema()
        metadata: Object = {"name": self.name, "labels": self._labels}
        queue = {"kueue.x-k8s.io/queue-name": request.placement.queue}
        labels = {**self._labels, **queue} if request.placement.queue else self._labels
        manifest = trainjob.manifest(
            request, {**metadata, "labels": labels}, schema, self._runtime_kind()
        )
        files = {**request.files(), job.LIBRARY_FILE: library.archive()}
        code = {name: base64.b64encode(content).decode() for name, content in files.items()}

        self._created = True
        self._lease.take()
        metadata["ownerReferences"] = manifest["metadata"]["ownerReferences"] = self._lease.owners
        api.create(CONFIG_MAPS, {"metadata": metadata, "binaryData": code, "immutable": True})
        api.create(TRAIN_JOBS, manifest)
        say(f"Created TrainJob {api.namespace}/{self.name}: {request.size}")
        self._watches.append(Watch(api, TRAIN_JOBS, fieldSelector=f"metadata.name={self.name}"))
        self._watches.append(Watch(api, PODS, labelSelector=trainjob.pod_selector(self.name)))

    def state(self) -> State:
        jobs, pod_bodies = (list(watch.objects.values()) for watch in self._watches)
        pods = [Pod(body, trainjob.node_of(body), trainjob.CONTAINER) for body in pod_bodies]
        self._logs.update(pods)
        if not jobs or "deletionTimestamp" in jobs[0]["metadata"]:
            return State(Phase.FAILED, "it was deleted while this step waited for it.")
        # Kept, because a Job that gives up deletes its pods.
        for pod in pods:
            if pod.failure and "deletionTimestamp" not in pod.body["metadata"]:
                self._failures.setdefault(pod.uid, pod.failure)
        state = replace(trainjob.state(jobs[0]), failures=list(self._failures.values()))
        waiting = [pod.waiting for pod in pods if pod.waiting and not pod.has_started]
        return replace(state, reason=state.reason or min(waiting, default=""))

    def stop(self) -> None:
        self._logs.close(patience=5)
        for watch in self._watches:
            watch.close()
        if not self._created:
            return
        try:
            with ignoring(403):
                self._api.delete(TRAIN_JOBS, self.name)
                self._api.delete(CONFIG_MAPS, self.name)
            self._lease.release()
        except ApiError as error:
            say(f"warning: Job {self.name} could not be deleted. {error.message}")

    def _schema(self) -> trainjob.Schema:
        with ignoring(404):
            return trainjob.read_schema(self._api.call("GET", f"/openapi/v3{TRAIN_JOBS.root}"))
        raise UsageError(
            "This cluster does not have Kubeflow Trainer v2.",
            fix="Install it, or switch to a context that has it.",
        )

    def _runtime_kind(self) -> str:
        """Trainer does not fall back from one kind to the other."""
        with ignoring(403):
            if self._api.get(RUNTIMES, self._request.placement.runtime):
                return "TrainingRuntime"
        return "ClusterTrainingRuntime"

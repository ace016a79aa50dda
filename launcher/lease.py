"""Makes Kubernetes itself delete a job whose step has died.

A terminated step has under a second, so no handler can be relied on. The lease is a Job that never
has a pod and owns the training job. The step keeps raising its deadline. When that passes,
Kubernetes deletes the lease, and its garbage collector deletes what the lease owns.
"""

import math
import threading
import time
from collections.abc import Mapping

from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher.api import JOBS, Api, ApiError, Object, ignoring, timestamp

_START_SECONDS = 10


class Lease:
    def __init__(self, api: Api, key: str, seconds: int, labels: Mapping[str, str]) -> None:
        self._api, self._seconds, self._labels = api, seconds, labels
        self.name = f"{key}-lease"
        self.owners: list[Object] = []  # For the objects that must not outlive the step.
        self._started = 0.0
        self._released = threading.Event()

    def take(self) -> None:
        """Creates the lease, or takes over the one of an earlier start of this step."""
        if not self._seconds:
            return
        try:
            lease = self._acquire()
        except ApiError as error:
            if error.status != 403:
                raise
            say(f"warning: The job could outlive this run, as it has no lease. {error.message}")
            return
        if lease is None:
            self._api.delete(JOBS, self.name)
            say("warning: The job could outlive this run, as Kubernetes did not start its lease.")
            return
        # Not a controller, or Kueue would take the job for the lease's child and never queue it.
        uid = lease["metadata"]["uid"]
        self.owners = [
            {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "name": self.name,
                "uid": uid,
                "controller": False,
            }
        ]
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        if self._seconds:
            with ignoring(403):
                self._api.delete(JOBS, self.name)

    def _acquire(self) -> Object | None:
        deadline = time.monotonic() + _START_SECONDS
        lease: Object | None = None
        while time.monotonic() < deadline:
            lease = lease or self._api.create(JOBS, self._manifest())
            started = lease.get("status", {}).get("startTime")
            if started and not self._is_expiring(lease):
                self._started = timestamp(started)
                with ignoring(404):
                    return self._renew()
            if started:  # An earlier one, on its way out.
                deadline = time.monotonic() + _START_SECONDS
            time.sleep(0.1)
            lease = self._api.get(JOBS, self.name)
        return None

    def _is_expiring(self, lease: Object) -> bool:
        """Renewing at the last moment can be accepted while the job still dies."""
        end = timestamp(lease["status"]["startTime"]) + lease["spec"]["activeDeadlineSeconds"]
        return "deletionTimestamp" in lease["metadata"] or end - self._api.now() < 2

    def _renew(self) -> Object:
        deadline = math.ceil(self._api.now() - self._started) + self._seconds
        changes = {"spec": {"activeDeadlineSeconds": deadline}}
        return self._api.call("PATCH", self._api.path(JOBS, self.name), body=changes, patience=0)

    def _keep_renewing(self) -> None:
        # Often, so that an outage of most of the lease still leaves time.
        pause = self._seconds / 5
        while not self._released.wait(pause):
            try:
                self._renew()
                pause = self._seconds / 5
            except ApiError as error:
                if error.status == 404:
                    return
                pause = 1.0

    def _manifest(self) -> Object:
        # No pod is ever made, but Pod Security `restricted` judges the template.
        security = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        container = {
            "name": "lease",
            "image": "registry.k8s.io/pause:3.10",
            "securityContext": security,
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "labels": dict(self._labels)},
            "spec": {
                "parallelism": 0,
                "completions": 1,
                "ttlSecondsAfterFinished": 0,
                "activeDeadlineSeconds": self._seconds,
                "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
            },
        }

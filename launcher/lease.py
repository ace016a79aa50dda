"""Makes Kubernetes itself delete a job whose step has died.

A terminated step has under a second, so no handler can be relied on. The lease is a Job that never
has a pod and owns the training job. The step keeps raising its deadline. When that passes,
Kubernetes deletes the lease, and its garbage collector deletes what the lease owns.
"""

import contextlib
import json
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict

from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher.api import Api, ApiError, ignoring
from kfp_trainjob.launcher.objects import JOBS, Object, dig, is_deleting, owned_by, timestamp
from kfp_trainjob.launcher.state import Spent

_START_SECONDS = 20
_SPENT, _SUCCEEDED = "kfp-trainjob/spent", "kfp-trainjob/succeeded"
# After an overdue renewal, a job that vanishes within this time went with its lease.
_LAPSE_SECONDS = 60


class Lease:
    """It also carries what a restarted step needs to know: `spent` and `succeeded`."""

    def __init__(self, api: Api, key: str, seconds: int, labels: Mapping[str, str]) -> None:
        self._api, self._seconds, self._labels = api, seconds, labels
        self.name = f"{key}-lease"
        self.owners: list[Object] = []  # For the objects that must not outlive the step.
        self.spent, self.succeeded = Spent(), False
        self._started = self._renewed_at = self._overdue_at = 0.0
        self._stopped = threading.Event()
        self._lock = threading.Lock()

    def take(self) -> None:
        """Creates the lease, or takes over the one that an earlier start of this step left."""
        self._stopped.set()
        is_first, self.owners = not self._renewed_at, []
        if not self._seconds:
            return
        try:
            lease = self._acquire(is_first)
        except ApiError as error:
            if error.status != 403:
                raise
            say(f"warning: The job could outlive this run, as it has no lease. {error.message}")
            return
        if lease is None:
            with ignoring(403):
                self._api.delete(JOBS, self.name)
            say("warning: The job could outlive this run, as Kubernetes did not start its lease.")
            return
        self.owners = owned_by(lease, JOBS.api_version, "Job")
        self._stopped, self._overdue_at = threading.Event(), 0.0
        threading.Thread(target=self._keep_renewing, args=[self._stopped], daemon=True).start()

    @property
    def has_lapsed(self) -> bool:
        """Whether it went unrenewed for too long, as in an outage or while a laptop slept."""
        now = time.time()
        return bool(self.owners) and (self._is_overdue or now - self._overdue_at < _LAPSE_SECONDS)

    def record_spent(self) -> None:
        if self.owners:
            with ignoring(404):
                self._renew(self._seconds, patience=None)

    def record_success(self, linger: int) -> None:
        """Lets the lease end by itself in `linger` seconds."""
        self._stopped.set()
        self.succeeded = True
        if self.owners:
            with ignoring(404):
                self._renew(min(linger, self._seconds), patience=30)

    def release(self, patience: float) -> None:
        self._stopped.set()
        if self._seconds:
            with ignoring(403):
                self._api.delete(JOBS, self.name, patience=patience)

    @property
    def _is_overdue(self) -> bool:
        return time.time() - self._renewed_at > self._seconds - 2

    def _acquire(self, is_first: bool) -> Object | None:
        deadline, said = time.monotonic() + _START_SECONDS, False
        lease: Object | None = None
        pause = 0.02
        while lease is None or time.monotonic() < deadline:
            if lease is None:
                lease = self._api.create(JOBS, self._manifest())
                deadline = time.monotonic() + _START_SECONDS
            started = lease.get("status", {}).get("startTime")
            if started and not self._is_expiring(lease):
                self._started = timestamp(started)
                if is_first:
                    self._recall(dig(lease, "metadata", "annotations"))
                with ignoring(404):
                    return self._renew(self._seconds, patience=None)
            if started and not said:
                said, deadline = True, time.monotonic() + _LAPSE_SECONDS
                say("Waiting: Kubernetes is removing the expired lease of an earlier start.")
            time.sleep(pause := min(pause * 1.5, 1))
            lease = self._api.get(JOBS, self.name)
        return None

    def _recall(self, notes: Mapping[str, str]) -> None:
        self.succeeded = notes.get(_SUCCEEDED) == "true"
        with contextlib.suppress(KeyError, ValueError, TypeError):
            vars(self.spent).update(vars(Spent(**json.loads(notes[_SPENT]))))

    def _is_expiring(self, lease: Object) -> bool:
        """Renewing at the last moment can be accepted while the job still dies."""
        end = timestamp(lease["status"]["startTime"]) + lease["spec"]["activeDeadlineSeconds"]
        return is_deleting(lease) or end - self._api.now() < 2

    def _renew(self, seconds: int, patience: float | None) -> Object:
        with self._lock:
            notes = {_SPENT: json.dumps(asdict(self.spent)), _SUCCEEDED: json.dumps(self.succeeded)}
            deadline, asked_at = math.ceil(self._api.now() - self._started) + seconds, time.time()
            changes = {
                "metadata": {"annotations": notes},
                "spec": {"activeDeadlineSeconds": deadline},
            }
            lease = self._api.patch(JOBS, self.name, changes, patience)
            if self._is_overdue:
                self._overdue_at = time.time()
            self._renewed_at = asked_at
            return lease

    def _keep_renewing(self, stopped: threading.Event) -> None:
        # Often, so that an outage of most of the lease still leaves time.
        pause = usual = max(self._seconds / 5, min(self._seconds / 3, 10))
        while not stopped.wait(pause):
            try:
                self._renew(self._seconds, patience=0)
                pause = usual
            except ApiError as error:
                if error.status == 404:
                    return
                pause = max(error.retry_after, 1)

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

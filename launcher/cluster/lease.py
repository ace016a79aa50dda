"""Makes Kubernetes itself delete a job whose step has died.

A terminated step has under a second, so no handler can be relied on. The lease is a Job that never
has a pod and owns the training job. The step keeps raising its deadline. When that passes,
Kubernetes deletes the lease, and its garbage collector deletes what the lease owns.

Kueue may take every Job of a namespace, and a Job that it suspends never reaches its deadline.
There the lease is a Job that is complete from the start, which Kueue ignores, and the step raises
its time to live. That is not the first choice, because some clusters sweep up completed Jobs.
"""

import contextlib
import json
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict

from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.retry import backoff
from kfp_trainjob.launcher.kinds.job_labels import KEY
from kfp_trainjob.launcher.kube import objects
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import JOBS, Object, dig, is_deleting, timestamp
from kfp_trainjob.launcher.preflight.step_role import WITHOUT_LEASE
from kfp_trainjob.launcher.state import LimitUsage

_START_SECONDS = 20
_USAGE, _SUCCEEDED = "kfp-trainjob/spent", "kfp-trainjob/succeeded"
# After an overdue renewal, a job that vanishes within this time went with its lease.
_LAPSE_SECONDS = 60
_DEADLINE, _TTL = "activeDeadlineSeconds", "ttlSecondsAfterFinished"


class Lease:
    """The lease's annotations also keep `usage` and `succeeded` for a restarted step."""

    def __init__(self, api: Api, key: str, seconds: int, labels: Mapping[str, str]) -> None:
        self._api, self._seconds, self._labels = api, seconds, labels
        self.name = f"{key}-lease"
        self.owners: list[Object] = []  # The owner references that tie an object to the lease.
        self.usage, self.succeeded = LimitUsage(), False
        self._started = self._renewed_at = self._overdue_at = 0.0
        self.is_suspended = self.is_kept = self._was_swept = False
        self._timer = _DEADLINE  # The field of the Job's spec that makes the lease expire.
        self._stopped = threading.Event()
        self._lock = threading.Lock()

    def take(self) -> None:
        """Create the lease, or take over the one that an earlier start of this step left."""
        self._stopped.set()
        is_first, self.owners = not self._renewed_at, []
        self.is_suspended = self._was_swept = False
        if not self._seconds:
            return
        try:
            lease = self._acquire(is_first)
        except ApiError as error:
            if error.status != 403:
                raise
            raise UsageError(
                f"The job was not started, as it has no lease to end it. {error.message}",
                fix=f"{error.fix} {WITHOUT_LEASE}".strip(),
                evidence=error.evidence,
            ) from error
        if lease is None:
            with ignoring(403):
                self._api.delete(JOBS, self.name)
            raise Error(
                f"The job was not started, as Kubernetes did not start its lease, {self.name}.",
                fix=f"Ask an administrator what holds up Jobs in {self._api.namespace}. "
                + WITHOUT_LEASE,
            )
        self.owners = objects.owned_by(lease, JOBS.api_version, "Job")
        self._stopped, self._overdue_at = threading.Event(), 0.0
        threading.Thread(target=self._keep_renewing, args=[self._stopped], daemon=True).start()

    @property
    def has_lapsed(self) -> bool:
        """Return whether it went unrenewed for too long, as in an outage or a laptop's sleep."""
        now = time.time()
        return bool(self.owners) and (self._is_overdue or now - self._overdue_at < _LAPSE_SECONDS)

    def was_swept(self) -> bool:
        """Return whether something has deleted it as one more completed Job."""
        if self._timer == _TTL and self.owners and not self._was_swept:
            with contextlib.suppress(ApiError):
                lease = self._api.get(JOBS, self.name)
                self._was_swept = lease is None or is_deleting(lease)
        return self._was_swept

    def keep(self) -> None:
        """Remove the lease's timers, so that it and all that it owns stay."""
        self._stopped.set()
        with self._lock:
            self._api.patch(JOBS, self.name, {"spec": {_TTL: None, _DEADLINE: None}})
            self.is_kept = True

    def record_usage(self) -> None:
        if self.owners:
            with ignoring(404):
                self._renew(self._seconds, retry_seconds=None)

    def record_success(self, linger: int) -> None:
        """Record the job's success, and let the lease expire in `linger` seconds."""
        self._stopped.set()
        self.succeeded = True
        if self.owners:
            with ignoring(404):
                self._renew(min(linger, self._seconds), retry_seconds=30)

    def release(self, retry_seconds: float) -> None:
        self._stopped.set()
        if self._seconds and not self.is_kept:
            with ignoring(403):
                self._api.delete(JOBS, self.name, retry_seconds=retry_seconds)

    @property
    def _is_overdue(self) -> bool:
        return time.time() - self._renewed_at > self._seconds - 2

    def _acquire(self, is_first: bool) -> Object | None:
        deadline, said = time.monotonic() + _START_SECONDS, False
        lease: Object | None = None
        pauses = backoff(0.04, 1, 1.5)
        while lease is None or time.monotonic() < deadline:
            if lease is None:
                lease = self._api.create(JOBS, self._manifest())
                deadline = time.monotonic() + _START_SECONDS
            if _timer_of(lease) == _DEADLINE and lease["spec"].get("suspend"):
                self._api.delete(JOBS, self.name)
                self._timer, lease = _TTL, None
                time.sleep(next(pauses))
                continue
            self._timer, started = _timer_of(lease), _start_of(lease)
            if started and not self._is_expiring(lease):
                self._started = timestamp(started)
                if is_first:
                    self._recall(dig(lease, "metadata", "annotations"))
                with ignoring(404):
                    return self._renew(self._seconds, retry_seconds=None)
            if started and not said:
                said, deadline = True, time.monotonic() + _LAPSE_SECONDS
                logger.info("Waiting: Kubernetes is removing an earlier start's expired lease.")
            time.sleep(next(pauses))
            lease = self._api.get(JOBS, self.name)
        return None

    def _recall(self, annotations: Mapping[str, str]) -> None:
        self.succeeded = annotations.get(_SUCCEEDED) == "true"
        with contextlib.suppress(KeyError, ValueError, TypeError):
            vars(self.usage).update(vars(LimitUsage(**json.loads(annotations[_USAGE]))))

    def _is_expiring(self, lease: Object) -> bool:
        """Return whether it is too late to renew: the renewal could succeed and the job die."""
        end = timestamp(_start_of(lease)) + lease["spec"].get(self._timer, math.inf)
        return is_deleting(lease) or end - self._api.now() < 2

    def _renew(self, seconds: int, retry_seconds: float | None) -> Object:
        with self._lock:
            annotations = {_USAGE: json.dumps(asdict(self.usage))}
            annotations[_SUCCEEDED] = json.dumps(self.succeeded)
            deadline, asked_at = math.ceil(self._api.now() - self._started) + seconds, time.time()
            timers = {} if self.is_kept else {_TTL: 0, self._timer: deadline}
            changes = {"metadata": {"annotations": annotations}, "spec": timers}
            lease = self._api.patch(JOBS, self.name, changes, retry_seconds)
            self.is_suspended |= self._timer == _DEADLINE and bool(lease["spec"].get("suspend"))
            if self._is_overdue:
                self._overdue_at = time.time()
            self._renewed_at = asked_at
            return lease

    def _keep_renewing(self, stopped: threading.Event) -> None:
        # Renew often, so that the lease survives an outage of most of its duration.
        pause = usual = max(self._seconds / 5, min(self._seconds / 3, 10))
        while not stopped.wait(pause):
            try:
                self._renew(self._seconds, retry_seconds=0)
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
        image = "registry.k8s.io/pause:3.10"
        container = {"name": "lease", "image": image, "securityContext": security}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "labels": dict(self._labels)},
            "spec": {
                "parallelism": 0,
                "completions": int(self._timer == _DEADLINE),
                _TTL: 0,
                self._timer: self._seconds,
                "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
            },
        }


def delete_if_kept(api: Api, job: Object) -> None:
    """Delete the lease through which a job was kept, if there is one."""
    for owner in job["metadata"].get("ownerReferences", []):
        if owner["name"] == f"{dig(job, 'metadata', 'labels').get(KEY)}-lease":
            with ignoring(403):
                if (lease := api.get(JOBS, owner["name"])) and _TTL not in lease["spec"]:
                    api.delete(JOBS, owner["name"])


def _timer_of(lease: Object) -> str:
    return _TTL if lease["spec"].get("completions") == 0 else _DEADLINE


def _start_of(lease: Object) -> str:
    """Return the time from which its timer counts, which is empty until that has begun."""
    if _timer_of(lease) == _TTL:
        return str(objects.condition(lease, "Complete").get("lastTransitionTime", ""))
    return str(dig(lease, "status").get("startTime", ""))

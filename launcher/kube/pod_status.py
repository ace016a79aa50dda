"""What a pod's status says about the part of a job that it runs."""

import re
from dataclasses import dataclass, replace

from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.launcher.kube.objects import Object, condition, dig, is_deleting, timestamp
from kfp_trainjob.launcher.state import Reason

_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted from a tainted or lost node",
    "DeletionByPodGC": "was on a node that is gone",
    "NodeLost": "was on a node that is gone",
    "EvictionByEvictionAPI": "was evicted",
    "Evicted": "was evicted",
}
# The kubelet evicts for these reasons too, but they are no disruption: a restart would repeat them.
_OVER_ITS_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral")
# The pods of a lost machine never go away, so the wait for them ends with their grace period.
_LATE_SECONDS = 5
_COLLECTOR_SECONDS = 60
# Training Operator adds this init container to each worker. It waits 200 s for the master's name.
MASTER_WAIT_CONTAINER = "init-pytorch"


@dataclass(frozen=True)
class Pod:
    body: Object
    node: int  # Its rank among the job's nodes.
    container: str
    initializer: str = ""  # The name of an initializer's job. It is empty for a node.
    title: str = ""  # Such as "chief" or "ps 0", in a kind with roles.
    is_leader: bool = False  # Its success is the job's.
    is_optional: bool = False  # The job can go on without it.
    is_retried: bool = False  # The job's own manifest asks for another try after a failure.

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def display_name(self) -> str:
        return self.initializer or self.title or f"node {self.node}"

    @property
    def phase(self) -> str:
        return str(self.body.get("status", {}).get("phase", "Pending"))

    @property
    def status(self) -> Object:
        return self._named(self.body.get("status", {}).get("containerStatuses", []))

    @property
    def init_statuses(self) -> list[Object]:
        return list(self.body.get("status", {}).get("initContainerStatuses", []))

    @property
    def devices(self) -> dict[str, str]:
        limits = self._named(self.body["spec"]["containers"]).get("resources", {}).get("limits", {})
        return accelerators.devices(limits)

    @property
    def is_deleting(self) -> bool:
        return is_deleting(self.body)

    @property
    def is_running(self) -> bool:
        return "running" in self.status.get("state", {})

    @property
    def termination(self) -> Object | None:
        return last_termination(self.status)

    @property
    def is_over(self) -> bool:
        """Return whether its container has ended for good, so that no more log will come."""
        will_restart = self.is_retried and self.phase not in ("Succeeded", "Failed")
        return bool(self.termination) and not will_restart

    @property
    def has_started(self) -> bool:
        return self.is_running or self.termination is not None

    @property
    def started_at(self) -> float | None:
        started = (self.termination or dig(self.status, "state", "running")).get("startedAt")
        return timestamp(started) if started else None

    @property
    def is_unreachable(self) -> bool:
        """Return whether its machine is silent, for which Kubernetes changes only Ready."""
        statuses = self.body.get("status", {}).get("containerStatuses", [])
        return (
            self.is_running
            and all(status.get("ready") for status in statuses)
            and condition(self.body, "Ready").get("status") == "False"
            and not self.body["spec"].get("readinessGates")
            and condition(self.body, "ContainersReady").get("status") != "False"
        )

    @property
    def disruption(self) -> Reason | None:
        """Return the reason if the cluster reports that it evicted or lost the pod."""
        status, marked = self.body.get("status", {}), condition(self.body, "DisruptionTarget")
        if self.phase == "Succeeded" or self._over_its_limit:
            return None
        if (self.termination or {}).get("reason") == "Unknown":  # containerd, after a reboot.
            return Reason(f"the machine of {self.display_name} was restarted")
        waits = (each for each in self.init_statuses if each["name"] == MASTER_WAIT_CONTAINER)
        is_plain = self.phase == "Failed" and not status.get("reason") and not marked
        if is_plain and any((last_termination(each) or {}).get("exitCode") for each in waits):
            return Reason(
                f"{self.display_name} gave up waiting for the master to start",
                fix="With restartPolicy: OnFailure, a Worker waits for as long as that takes.",
            )
        # DisruptionTarget alone proves nothing, since the eviction may not go ahead.
        if marked.get("status") == "True" and (self.is_deleting or self.phase == "Failed"):
            status = marked
        elif self.phase != "Failed" or status.get("reason") in (None, "", "DeadlineExceeded"):
            return None
        what = _DISRUPTIONS.get(status.get("reason", ""), "was stopped by its machine")
        evidence = ": ".join(filter(None, [status.get("reason"), status.get("message")]))
        return Reason(f"the pod of {self.display_name} {what}", evidence)

    @property
    def report(self) -> Failure | None:
        """Return the failure that the node wrote as its termination message."""
        return Failure.loads((self.termination or {}).get("message", ""))

    @property
    def failure(self) -> Failure | None:
        ended, part = self.termination or {}, self.initializer or self.title
        if self._over_its_limit:
            fix = "Raise that limit, or write less to the pod's own disk and to /dev/shm."
            message = f"It was evicted for passing a limit. {fix}"
            return Failure(self.node, 137, 0, None, message, self._over_its_limit, part=part)
        if not ended.get("exitCode"):
            return None
        reason, finished = ended.get("reason", "Error"), ended.get("finishedAt")
        failure = self.report or Failure(
            self.node,
            ended["exitCode"],
            timestamp(finished) if finished else 0,
            message=self._unreported(reason),
            evidence=ended.get("message", ""),
            part=part,
        )
        return replace(failure, out_of_memory=reason == "OOMKilled")

    def _unreported(self, reason: str) -> str:
        if reason in ("StartError", "ContainerCannotRun"):
            return "Its container could not start. The image needs python3, or the given command."
        if self.initializer:
            return "Check its log, and its URI and Secret in initializers."
        return "" if reason == "Error" else f"Kubernetes gives the reason {reason}."

    @property
    def _over_its_limit(self) -> str:
        message = self.body.get("status", {}).get("message", "")
        return message if self.phase == "Failed" and _OVER_ITS_LIMIT.search(message) else ""

    def _named(self, entries: list[Object]) -> Object:
        return next((entry for entry in entries if entry["name"] == self.container), {})


def may_be_running(body: Object, now: float, waited: float) -> bool:
    """Return whether a pod that is to go may still run. `now` is the server's time."""
    if body.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return False
    if is_deleting(body):  # Its deletionTimestamp is the end of its grace period.
        return now < timestamp(body["metadata"]["deletionTimestamp"]) + _LATE_SECONDS
    return waited < _COLLECTOR_SECONDS


def last_termination(status: Object) -> Object | None:
    """Return how a container last terminated, even if it has been restarted since."""
    states = (status.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next(filter(None, states), None)

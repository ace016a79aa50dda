"""What a pod's status says about the part of a job that it runs."""

import re
from dataclasses import dataclass, replace

from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher.kube.objects import Object, condition, is_deleting, timestamp
from kfp_trainjob.launcher.state import Reason

_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted from a tainted or lost node",
    "DeletionByPodGC": "was on a node that is gone",
    "NodeLost": "was on a node that is gone",
    "EvictionByEvictionAPI": "was evicted",
    "Evicted": "was evicted",
}
# The kubelet evicts for these too, but the same job would do it again.
_OVER_ITS_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral")
# The pods of a lost machine never go away, so the wait for them ends with their grace period.
_LATE_SECONDS = 5
_COLLECTOR_SECONDS = 60
# Training Operator adds it to each worker. It gives up on the master's name after 200 s.
AWAITS_MASTER = "init-pytorch"


@dataclass(frozen=True)
class Pod:
    body: Object
    node: int  # Its rank among the job's nodes.
    container: str
    helper: str = ""  # The name of an initializer. Empty for a node.
    title: str = ""  # Such as "chief" or "ps 0", in a kind with roles.
    leads: bool = False  # Its success is the job's.
    is_spare: bool = False  # The job can go on without it.
    is_retried: bool = False  # The job's own manifest asks for another try after a failure.

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def mark(self) -> str:
        return self.helper or self.title or f"node {self.node}"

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
        return {name: amount for name, amount in limits.items() if "/" in name}

    @property
    def is_deleting(self) -> bool:
        return is_deleting(self.body)

    @property
    def is_running(self) -> bool:
        return "running" in self.status.get("state", {})

    @property
    def ended(self) -> Object | None:
        return last_ending(self.status)

    @property
    def is_over(self) -> bool:
        """Whether no more of its log is to be shown."""
        return bool(self.ended) and (not self.is_retried or self.phase in ("Succeeded", "Failed"))

    @property
    def has_started(self) -> bool:
        return self.is_running or self.ended is not None

    @property
    def started_at(self) -> float | None:
        started = (self.ended or self.status.get("state", {}).get("running", {})).get("startedAt")
        return timestamp(started) if started else None

    @property
    def is_out_of_reach(self) -> bool:
        """When a node falls silent, Kubernetes changes its pods' Ready and nothing else."""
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
        """If the cluster says that it took the pod away."""
        status, marked = self.body.get("status", {}), condition(self.body, "DisruptionTarget")
        if self.phase == "Succeeded" or self._over_its_limit:
            return None
        if (self.ended or {}).get("reason") == "Unknown":  # containerd's word after a reboot.
            return Reason(f"the machine of {self.mark} was restarted")
        endings = (last_ending(s) for s in self.init_statuses if s["name"] == AWAITS_MASTER)
        is_plain = self.phase == "Failed" and not status.get("reason") and not marked
        if is_plain and any(ending and ending["exitCode"] for ending in endings):
            return Reason(
                f"{self.mark} gave up waiting for the master to start",
                fix="With restartPolicy: OnFailure, a Worker waits for as long as that takes.",
            )
        # A mark alone can be taken back, when the eviction does not go ahead.
        if marked.get("status") == "True" and (self.is_deleting or self.phase == "Failed"):
            status = marked
        elif self.phase != "Failed" or status.get("reason") in (None, "", "DeadlineExceeded"):
            return None
        what = _DISRUPTIONS.get(status.get("reason", ""), "was stopped by its machine")
        evidence = ": ".join(filter(None, [status.get("reason"), status.get("message")]))
        return Reason(f"the pod of {self.mark} {what}", evidence)

    @property
    def report(self) -> Failure | None:
        """The node's own account of its failure."""
        return Failure.loads((self.ended or {}).get("message", ""))

    @property
    def failure(self) -> Failure | None:
        ended = self.ended or {}
        if self._over_its_limit:
            fix = "Raise that limit, or write less to the pod's own disk and to /dev/shm."
            message = f"It was evicted for passing a limit. {fix}"
            return Failure(self.node, 137, 0, None, message, self._over_its_limit, part=self._part)
        if not ended.get("exitCode"):
            return None
        reason, finished = ended.get("reason", "Error"), ended.get("finishedAt")
        failure = self.report or Failure(
            self.node,
            ended["exitCode"],
            timestamp(finished) if finished else 0,
            message=self._unreported(reason),
            evidence=ended.get("message", ""),
            part=self._part,
        )
        return replace(failure, out_of_memory=reason == "OOMKilled")

    @property
    def _part(self) -> str:
        return self.helper or self.title

    def _unreported(self, reason: str) -> str:
        if reason in ("StartError", "ContainerCannotRun"):
            return (
                "Its container could not start. The image needs python3, or a manifest's command."
            )
        if self.helper:
            return "Its log is above. Check its URI and Secret in initializers."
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


def last_ending(status: Object) -> Object | None:
    """How a container last ended. Kubernetes restarts one in place, so look back too."""
    states = (status.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next(filter(None, states), None)

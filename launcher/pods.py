"""What a pod's status says about the node of a job that it runs."""

from dataclasses import dataclass

from kfp_trainjob.contract.job import Failure
from kfp_trainjob.launcher.api import Object, timestamp


@dataclass(frozen=True)
class Pod:
    body: Object
    node: int  # Its rank among the job's nodes.
    container: str

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def status(self) -> Object:
        statuses = self.body.get("status", {}).get("containerStatuses", [])
        return next((status for status in statuses if status["name"] == self.container), {})

    @property
    def is_running(self) -> bool:
        return "running" in self.status.get("state", {})

    @property
    def ended(self) -> Object | None:
        """How its container last ended. Kubernetes restarts one in place, so look back too."""
        states = (self.status.get(key, {}).get("terminated") for key in ("state", "lastState"))
        return next(filter(None, states), None)

    @property
    def has_started(self) -> bool:
        return self.is_running or self.ended is not None

    @property
    def failure(self) -> Failure | None:
        ended = self.ended
        if ended is None or ended["exitCode"] == 0:
            return None
        if reported := Failure.loads(ended.get("message", "")):
            return reported
        reason, finished = ended.get("reason", "Error"), ended.get("finishedAt")
        return Failure(
            self.node,
            ended["exitCode"],
            timestamp(finished) if finished else 0,
            message="" if reason == "Error" else f"Kubernetes gives the reason {reason}.",
            evidence=ended.get("message", ""),
        )

    @property
    def waiting(self) -> str:
        """Why it has not started, in Kubernetes's words."""
        for condition in self.body.get("status", {}).get("conditions", []):
            if condition["type"] == "PodScheduled" and condition["status"] == "False":
                return str(condition.get("message") or condition.get("reason", ""))
        waiting = self.status.get("state", {}).get("waiting", {})
        return ": ".join(filter(None, [waiting.get("reason"), waiting.get("message")]))

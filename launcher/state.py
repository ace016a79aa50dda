"""What a backend reports about its job."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from kfp_trainjob.contract.failure import Failure


class Phase(enum.Enum):
    QUEUED = enum.auto()  # Or suspended. No limit applies.
    STARTING = enum.auto()
    RUNNING = enum.auto()
    UNKNOWN = enum.auto()  # The cluster does not answer.
    DISRUPTED = enum.auto()  # Through no fault of its own, so a restart can help.
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class Reason:
    cause: str  # A clause. It is said once, so it holds no detail that comes and goes.
    evidence: str = ""  # In the cluster's own words.
    fix: str = ""
    routine: bool = False  # Every healthy job passes through it.
    is_suspension: bool = False  # The job waits until someone resumes it.
    is_own: bool = False  # The job's program is the cause, though no node has failed.

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.cause}.", self.fix, self.seen]))

    @property
    def seen(self) -> str:
        return f"Seen: {' '.join(self.evidence.split())}" if self.evidence else ""


@dataclass(frozen=True)
class State:
    phase: Phase
    reason: Reason | None = None
    failures: Sequence[Failure] = ()
    # How long the cause may still take to appear, when every failure so far is an echo.
    echo_seconds: float = 0
    # The job's own verdict, which the deletion of its pods does not put in doubt.
    is_settled: bool = False
    # It is queued as a part of starting, so the time that it has taken to start stays counted.
    is_still_starting: bool = False
    # The failures that came before a disruption and may have caused it, by ending the job.
    echoes: Sequence[Failure] = ()
    finished: Sequence[str] = ()  # The ranks that have exited with success.


@dataclass
class LimitUsage:
    """What a job has used of its limits. It outlives a restart of the step."""

    restarts: int = 0
    starting: float = 0  # Seconds since it last ran, or was preempted, suspended or restarted.
    running: float = 0  # Seconds, over all its attempts.

"""The one lifecycle of a job: start it, say why it waits, notice its end, and always stop it."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kfp_trainjob.contract.errors import Error, JobFailed, UsageError
from kfp_trainjob.contract.job import Failure, first_failure
from kfp_trainjob.contract.log import say

_TICK_SECONDS = 0.05
# How long other nodes get to report, after a failure and after what looks like a mere echo.
_SETTLE_SECONDS = 1.0
_SETTLE_SECONDS_FOR_ECHO = 10.0


class Phase(enum.Enum):
    ACTIVE = enum.auto()
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class State:
    phase: Phase
    reason: str = ""  # Why it waits, or why it failed as a whole.
    failures: Sequence[Failure] = ()


class Backend(Protocol):
    name: str

    def start(self) -> None: ...

    def state(self) -> State:
        """Must be cheap: it is asked many times a second."""

    def stop(self) -> None:
        """Ends whatever `start` began, however far it got, and finishes its logs."""


def run(backend: Backend) -> None:
    """Returns when the job has succeeded."""
    try:
        backend.start()
        state = _wait(backend)
    finally:
        backend.stop()
    if state.phase is not Phase.SUCCEEDED:
        raise _explain(backend.name, state)


def log_line(node: int, line: str) -> None:
    say(f"[node {node}] {line}")


def _wait(backend: Backend) -> State:
    said, failed_at = "", None
    while True:
        state = backend.state()
        if state.phase is not Phase.ACTIVE:
            return state
        # One failed node dooms the job. Kubernetes would restart it six times before saying so.
        if first := first_failure(state.failures):
            failed_at = failed_at or time.monotonic()
            patience = _SETTLE_SECONDS_FOR_ECHO if first.is_follower else _SETTLE_SECONDS
            if time.monotonic() - failed_at >= patience:
                return state
        elif state.reason and state.reason != said:
            say(f"Waiting: {state.reason}")
            said = state.reason
        time.sleep(_TICK_SECONDS)


def _explain(name: str, state: State) -> Error:
    first = first_failure(state.failures)
    if first is None:
        return JobFailed(f"Job {name} failed: {state.reason}")
    who = f"node {first.node}" if first.rank is None else f"rank {first.rank} on node {first.node}"
    return (UsageError if first.bad_input else JobFailed)(
        f"Job {name} failed: {who} {first.ending}.", fix=first.message, evidence=first.evidence
    )

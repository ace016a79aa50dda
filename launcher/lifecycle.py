"""The one lifecycle of a job: start it, say why it waits, restart it, and always stop it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.failure import first_failure
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import diagnose
from kfp_trainjob.launcher.job_output import JobOutput
from kfp_trainjob.launcher.limits import Clock, Limits
from kfp_trainjob.launcher.state import LimitUsage, Phase, Reason, State

_TICK_SECONDS = 0.05
# A job's objects change one by one, so a verdict waits for the others to catch up.
_SETTLE_SECONDS = 1.0
_ROUTINE_SECONDS = 3.0


class Backend(Protocol):
    output: JobOutput
    spent: LimitUsage

    @property
    def name(self) -> str: ...

    def start(self) -> None: ...

    def state(self) -> State:
        """Must be cheap: it is asked many times a second."""

    def restart(self) -> None: ...

    def stop(self, succeeded: bool | None) -> None:
        """Ends whatever `start` began, however far it got. None means that it was cut short."""


def run(backend: Backend, limits: Limits, then: Callable[[], None] = lambda: None) -> None:
    """Returns when the job has succeeded. During `then` it is still there, to be adopted."""
    succeeded = None
    try:
        backend.start()
        error = _see_through(backend, limits)
        if error is None:
            then()
        succeeded = error is None
    finally:
        backend.stop(succeeded)
    if error:
        raise error


def _see_through(backend: Backend, limits: Limits) -> Error | None:
    while (state := _wait(backend, limits)).phase is Phase.DISRUPTED:
        assert state.reason is not None
        spent = backend.spent
        if spent.restarts >= limits.max_restarts:
            cause = f"{state.reason.cause}, after {count(spent.restarts, 'restart')}"
            fix = f"{state.reason.fix} To try more often, raise max_restarts.".strip()
            return diagnose.error(backend.name, replace(state.reason, cause=cause, fix=fix))
        spent.restarts, spent.starting = spent.restarts + 1, 0
        logger.info(f"Restarting ({spent.restarts} of {limits.max_restarts}): {state.reason}")
        backend.restart()
    return None if state.phase is Phase.SUCCEEDED else diagnose.explain(backend.name, state)


def _wait(backend: Backend, limits: Limits) -> State:
    clock, narrator = Clock(limits, backend.spent, time.monotonic()), _Narrator()
    troubled_at = None
    while True:
        state, now = backend.state(), time.monotonic()
        backend.output.flush()
        if state.phase is Phase.SUCCEEDED:
            return state
        # One failed node dooms the job. Kubernetes would restart it six times before saying so.
        if state.failures or state.phase in (Phase.FAILED, Phase.DISRUPTED):
            state = _with_finished(state, backend.output.finished)
            troubled_at = now if troubled_at is None else troubled_at
            if now - troubled_at >= _patience(state):
                return _as_disruption(state)
        else:
            troubled_at = None
            if state.phase is Phase.QUEUED:  # Its next pods start from the beginning.
                backend.output.finished.clear()
            if passed := clock.advance(state, now):
                return State(Phase.FAILED, passed)
            quiet = clock.quiet(now, backend.output.last_sign)
            if 0 < limits.stall_timeout < quiet:
                return State(Phase.FAILED, diagnose.stall(backend.output, limits, fatal=True))
            if state.reason is None and quiet > limits.stall_warning:
                state = replace(state, reason=diagnose.stall(backend.output, limits, fatal=False))
            narrator.tell(state, now)
        time.sleep(_TICK_SECONDS)


def _with_finished(state: State, finished: Sequence[str]) -> State:
    """A rank that has left explains a lost connection, so no other cause is awaited for long."""
    first = first_failure(state.failures or state.echoes)
    if not finished or first is None or not first.lost_peer or first.preempted:
        return replace(state, finished=tuple(finished))
    failures, patience = state.failures or state.echoes, min(state.echo_seconds, _ROUTINE_SECONDS)
    return State(Phase.FAILED, None, failures, patience, finished=tuple(finished))


def _as_disruption(state: State) -> State:
    """A node that was signalled is no bug, whoever sent the signal."""
    first = first_failure(state.failures)
    if state.phase is Phase.DISRUPTED or not first or not first.preempted:
        return state
    return State(Phase.DISRUPTED, Reason("a signal stopped one of its nodes", first.message))


def _patience(state: State) -> float:
    first = first_failure(state.failures)
    if state.phase is not Phase.DISRUPTED and first and first.is_follower and not first.preempted:
        return max(state.echo_seconds, _SETTLE_SECONDS)
    return _SETTLE_SECONDS if first or state.phase is Phase.DISRUPTED else _SETTLE_SECONDS / 2


class _Narrator:
    """Says each reason once. One that is gone in a moment is not worth a line."""

    def __init__(self) -> None:
        self._said, self._cause, self._since = "", "", 0.0

    def tell(self, state: State, now: float) -> None:
        reason = state.reason
        cause = reason.cause if reason else ""
        if cause != self._cause:
            self._cause, self._since = cause, now
        patience = _ROUTINE_SECONDS if reason and reason.routine else _SETTLE_SECONDS
        if cause != self._said and now - self._since >= patience:
            self._said = cause
            logger.info(f"Waiting: {reason}" if reason else "The job is running.")

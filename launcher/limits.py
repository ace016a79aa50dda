"""Charges a job's time to its limits, and says when one is passed."""

from dataclasses import dataclass

from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.launcher.state import LimitUsage, Phase, Reason, State

_OUTAGE_SECONDS = 1800
_STALL_WARNING_SECONDS = 600


@dataclass(frozen=True)
class Limits:
    """In seconds, where 0 is no limit."""

    timeout: int = 0
    startup_timeout: int = 1800
    stall_timeout: int = 0
    max_restarts: int = 2

    @property
    def stall_warning(self) -> float:
        return min(self.stall_timeout / 2 or _STALL_WARNING_SECONDS, _STALL_WARNING_SECONDS)


class Clock:
    def __init__(self, limits: Limits, spent: LimitUsage, now: float) -> None:
        self._limits, self._spent, self._then = limits, spent, now
        self._phase, self._since = Phase.STARTING, now
        self._obstacle: Reason | None = None  # The last thing that kept the job from starting.
        self._before_eviction: Reason | None = None

    def quiet(self, now: float, last_sign: float) -> float:
        """For how long a running job has shown no progress."""
        return now - max(last_sign, self._since) if self._phase is Phase.RUNNING else 0

    def advance(self, state: State, now: float) -> Reason | None:
        limits, spent = self._limits, self._spent
        elapsed, self._then = now - self._then, now
        if state.phase is not self._phase:
            self._phase, self._since = state.phase, now
        seen = state.reason or Reason("")

        def passed(cause: str, fix: str) -> Reason:
            return Reason(
                ": ".join(filter(None, [cause, seen.cause])),
                seen.evidence,
                f"{seen.fix} {fix}".strip(),
                is_own=state.phase is Phase.RUNNING,
            )

        if state.phase is Phase.QUEUED:
            if not state.is_still_starting:
                spent.starting, self._obstacle = 0, None
            self._before_eviction = self._obstacle
        elif state.phase is Phase.STARTING:
            spent.starting += elapsed
            if seen.cause and not seen.routine:
                self._obstacle = seen
            else:  # Its new pods have not yet come as far as the evicted ones did.
                seen = self._before_eviction or seen
            if 0 < limits.startup_timeout < spent.starting:
                return passed(
                    f"it did not start within {duration(limits.startup_timeout)}",
                    "To wait longer, raise startup_timeout.",
                )
        elif state.phase is Phase.RUNNING:
            self._obstacle = self._before_eviction = None
            spent.starting, spent.running = 0, spent.running + elapsed
            if 0 < limits.timeout < spent.running:
                return passed(
                    f"it ran for longer than its timeout of {duration(limits.timeout)}",
                    "Raise timeout, or give it less to do.",
                )
        elif state.phase is Phase.UNKNOWN and now - self._since > _OUTAGE_SECONDS:
            return passed(f"nothing was heard of it for {duration(_OUTAGE_SECONDS)}", "")
        return None

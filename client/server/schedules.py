"""Recurring runs. KFP cannot change one, so a change is a swap that never has two active."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from kfp_server_api import V2beta1RecurringRun as RecurringRun

from kfp_trainjob.client.server import runs
from kfp_trainjob.client.server.connection import Server, ServerRefused, ServerUnreachable, equal
from kfp_trainjob.client.server.cron import Trigger
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.retry import retry
from kfp_trainjob.launcher.kube.rbac import STEP_ACCOUNT

# In the description, so that a swap that was killed can be told from a pause.
_TAKES_OVER = "Takes over from the active schedule "
_RUNS_AS = "Runs as "
_PAUSES = (0.5, 1, 2, 4)


@dataclass(frozen=True)
class ScheduleSpec:
    """All that makes two schedules the same."""

    trigger: Trigger
    pipeline_id: str
    version_id: str | None  # None follows the newest.
    experiment_id: str
    parameters: dict[str, object]
    catch_up: bool
    max_concurrency: int
    service_account: str


def spec_of(schedule: RecurringRun) -> ScheduleSpec:
    timing, reference = schedule.trigger, schedule.pipeline_version_reference
    cron, period = timing and timing.cron_schedule, timing and timing.periodic_schedule
    return ScheduleSpec(
        Trigger(cron.cron if cron else "", int(period.interval_second or 0) if period else 0),
        reference.pipeline_id if reference else "",
        (reference and reference.pipeline_version_id) or None,
        schedule.experiment_id,
        (schedule.runtime_config and schedule.runtime_config.parameters) or {},
        not schedule.no_catchup,
        int(schedule.max_concurrency or 0),
        schedule.service_account or "",
    )


def is_active(schedule: RecurringRun) -> bool:
    return bool(schedule.status == "ENABLED")


def summary(schedule: RecurringRun) -> dict[str, object]:
    """Return the row that `schedule list` prints."""
    spec = spec_of(schedule)
    return {
        "name": schedule.display_name,
        "state": "active" if is_active(schedule) else "paused",
        "when": str(spec.trigger),
        "version": "pinned" if spec.version_id or not spec.pipeline_id else "latest",
        "parameters": params.restore_ints(spec.parameters),
        "id": schedule.recurring_run_id,
    }


class Schedules:
    def __init__(self, server: Server) -> None:
        self._server, self._client = server, server.client

    def all(self, name: str | None = None) -> list[RecurringRun]:
        """Return the schedules with that name, or all of them, the oldest first."""
        query = {"namespace": self._server.namespace, "filter": name and equal("name", name)}
        found = self._server.each("recurring_runs", self._client.list_recurring_runs, **query)
        return sorted(found, key=lambda each: (each.created_at, each.recurring_run_id))

    def named(self, name: str) -> list[RecurringRun]:
        if not (found := self.all(name)):
            names = {each.display_name for each in self.all()}
            raise UsageError(f"There is no schedule {name!r}.", fix=choices(name, names))
        return found

    def apply(self, name: str, plan: ScheduleSpec, description: str) -> tuple[RecurringRun, str]:
        """Return the schedule, and whether it was "created", "replaced" or is "unchanged"."""
        before = self.all(name)
        active_before = _last_active(before)
        same = [each for each in before if _matches(each, plan)]
        chosen = next(filter(is_active, same), same[-1] if same else None)
        if chosen is None:
            for change in _changes(spec_of(self.current(before)), plan) if before else ():
                logger.info(f"Changed: {change}")
            note = f" {_TAKES_OVER}{active_before.recurring_run_id}" if active_before else ""
            asked = f" {_RUNS_AS}{plan.service_account}." if plan.service_account else ""
            chosen = self._create(name, plan, description + asked + note, before)
            self._check_account(chosen, plan)
        others = [each for each in before if each is not chosen]
        if active_before or not before:
            self._swap(chosen, others, is_new=not same, fallback=active_before)
        for other in others:
            try:
                if not self.remove(other):
                    logger.info(
                        "note: The old schedule stays, paused, as deleting it would end its run."
                    )
            except Error as error:
                logger.warning(f"The old schedule is paused, and was not deleted. {error.message}")
        chosen = self._settle(name, chosen)
        is_kept = any(each.recurring_run_id == chosen.recurring_run_id for each in same)
        is_same = is_kept and (active_before is None or active_before in same)
        return chosen, "unchanged" if is_same else "replaced" if before else "created"

    def current(self, found: list[RecurringRun]) -> RecurringRun:
        """Of the schedules with one name, return the one that has replaced the others."""
        return next(filter(is_active, found), [e for e in found if e not in _replaced(found)][-1])

    def pause(self, name: str) -> None:
        found = self.named(name)
        current = self.current(found)
        for each in filter(is_active, found):
            self.set_active(each, False)
        # One that it has replaced would make this look like a swap that was cut off.
        for each in found:
            if each.recurring_run_id in _note(current) and not self.remove(each):
                logger.info(
                    f"note: The previous version of schedule {name} still has a run in progress, "
                    f"so it was not deleted. Run `schedule pause {name}` again when that run ends."
                )

    def resume(self, name: str) -> None:
        self.set_active(self.current(self.named(name)), True)

    def delete(self, name: str) -> None:
        self.pause(name)
        if not all(list(map(self.remove, self.all(name)))):
            raise Error(
                f"{name} is paused, and not deleted: that would end its run, which is under way.",
                fix="Delete it when the run has ended, or terminate the run first.",
            )

    def set_active(self, schedule: RecurringRun, active: bool) -> None:
        client = self._client
        method = client.enable_recurring_run if active else client.disable_recurring_run
        action = f"{'resume' if active else 'pause'} the schedule"
        call = functools.partial(self._server.call, action, method, schedule.recurring_run_id)
        retry(call, (ServerUnreachable, ServerRefused), _is_transient, _PAUSES)

    def remove(self, schedule: RecurringRun) -> bool:
        """Delete a paused schedule, or return False if that would end one of its runs."""
        own = schedule.recurring_run_id
        query = {"namespace": self._server.namespace, "filter": equal("recurring_run_id", own)}
        listing = self._client.runs.run_service_list_runs
        if any(run.state not in runs.ENDED for run in self._server.each("runs", listing, **query)):
            return False
        try:
            self._server.call("delete the schedule", self._client.delete_recurring_run, own)
        except ServerRefused as error:
            if error.status != 404:
                raise
        return True

    def _create(
        self, name: str, plan: ScheduleSpec, description: str, before: list[RecurringRun]
    ) -> RecurringRun:
        try:
            return self._server.call(
                "add the schedule",
                self._client.create_recurring_run,
                experiment_id=plan.experiment_id,
                job_name=name,
                description=description,
                cron_expression=plan.trigger.cron or None,
                interval_second=plan.trigger.seconds or None,
                max_concurrency=plan.max_concurrency,
                no_catchup=not plan.catch_up,
                params=plan.parameters,
                pipeline_id=plan.pipeline_id,
                version_id=plan.version_id or "",  # The latest. kfp 2.16 refuses None.
                service_account=plan.service_account or None,
                enabled=not before,
            )
        except Error as error:
            error.fix = f"{error.fix} {'The old schedule is as it was.' if before else ''}".strip()
            raise

    def _check_account(self, made: RecurringRun, plan: ScheduleSpec) -> None:
        """For a pinned version, KFP 2.14.3 to 2.16.1 put their default in its place."""
        if plan.service_account in ("", made.service_account):
            return
        self.set_active(made, False)
        fate = "is not kept" if self.remove(made) else "is paused"
        raise UsageError(
            f"The server would run the schedule as {made.service_account} and not as "
            f"{plan.service_account}, so the new schedule {fate}.",
            fix="Set latest (--latest), for which this release keeps the account, or use KFP 2.17.",
        )

    def _swap(
        self,
        new: RecurringRun,
        others: list[RecurringRun],
        *,
        is_new: bool,
        fallback: RecurringRun | None,
    ) -> None:
        try:
            for old in filter(is_active, others):
                self.set_active(old, False)
            if not is_active(new):
                self.set_active(new, True)
        except BaseException as error:
            if fallback is None or fallback is new:
                raise
            try:
                self.set_active(new, False)  # Its reply may have been lost.
                self.set_active(fallback, True)
            except Error as second:
                raise Error(
                    f"The schedule {new.display_name} may now be paused. {second.message}",
                    fix="Set it again when the server is back: that finishes the change.",
                ) from error
            with contextlib.suppress(Error):
                if is_new:
                    self.remove(new)
            logger.info("The old schedule is active, as it was.")
            raise

    def _settle(self, name: str, own: RecurringRun) -> RecurringRun:
        """If two clients have each made a schedule at once, both keep the newest."""
        now = self.all(name)
        *losers, winner = [each for each in now if is_active(each)] or [None]
        for loser in losers:
            with contextlib.suppress(ServerRefused):
                self.set_active(loser, False)
                self.remove(loser)
        winner = winner or next((e for e in now if e.recurring_run_id == own.recurring_run_id), own)
        if winner.recurring_run_id != own.recurring_run_id and spec_of(winner) != spec_of(own):
            raise Error(f"Another client has replaced the schedule {name} meanwhile.")
        return winner


def _changes(old: ScheduleSpec, new: ScheduleSpec) -> Iterator[str]:
    """An option that is left out goes back to its default, which must not go unseen."""

    def facts(plan: ScheduleSpec) -> dict[str, object]:
        given = params.restore_ints(plan.parameters)
        shown: dict[str, object] = {"times": str(plan.trigger), "catch-up": plan.catch_up}
        shown["concurrency"] = plan.max_concurrency
        return shown | {f"parameter {name}": value for name, value in given.items()}

    was, now = facts(old), facts(new)
    for name in was | now:
        if was.get(name) != now.get(name):
            values = (repr(side[name]) if name in side else "its default" for side in (was, now))
            yield "the {} from {} to {}".format(name, *values)
    if old.pipeline_id != new.pipeline_id:
        yield "it runs another pipeline"
    elif old.version_id != new.version_id:
        yield "the pipeline's version"


def _last_active(found: list[RecurringRun]) -> RecurringRun | None:
    """Return the schedule that is active, or was when a swap was cut off."""
    active = list(filter(is_active, found))
    return active[-1] if active else next(iter(_replaced(found)), None)


def _replaced(found: list[RecurringRun]) -> list[RecurringRun]:
    """Return the schedules that another one of them has taken over from."""
    return [each for each in found if any(each.recurring_run_id in _note(o) for o in found)]


def _note(schedule: RecurringRun) -> str:
    return str((schedule.description or "").partition(_TAKES_OVER)[2])


def _matches(schedule: RecurringRun, plan: ScheduleSpec) -> bool:
    found, wanted = asdict(spec_of(schedule)), asdict(plan)
    was_asked_for = f"{_RUNS_AS}{found['service_account']}." in (schedule.description or "")
    is_default = STEP_ACCOUNT.fullmatch(found["service_account"]) and not was_asked_for
    if not plan.service_account and is_default:
        found["service_account"] = ""  # The server fills in its default.
    return found == wanted


def _is_transient(error: Error, _waited: float) -> bool:
    return not isinstance(error, ServerRefused) or error.status >= 500

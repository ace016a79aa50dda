"""Decides which task of a compiled pipeline runs when, and with which values, as a server does."""

import contextvars
import datetime
import itertools
import queue
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from kfp_trainjob.client.local import conditions, placeholders, step_io
from kfp_trainjob.components._dsl import task_graph as graph
from kfp_trainjob.components._dsl.task_graph import Component, Task, Values
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from kfp_trainjob.contract.util.log import logger

T = TypeVar("T")
# A server starts all the items of a loop that sets no `parallelism`, which would swamp a laptop.
DEFAULT_PARALLELISM = 2


@dataclass(frozen=True)
class _Result:
    outputs: Values = field(default_factory=dict)  # A task that was skipped or failed has none.
    error: Error | None = None


@dataclass(frozen=True)
class _Scope:
    """What a task inherits from the conditions, loops and inner pipelines around it."""

    folder: Path
    in_loop: bool = False
    retry: graph.Retry | None = None


def check(pipeline: Component, values: Values) -> None:
    """Refuse what the walk cannot run, so far as that shows before anything starts."""
    for visit in graph.visit(pipeline, {**values, **pipeline.defaults(), **_set(values)}):
        task = visit.task
        selectors = [s.selector for s in task.inputs.values() if isinstance(s, graph.ParentInput)]
        if (
            task.component.body is None
            or not all(map(graph.FIELD_SELECTOR.fullmatch, filter(None, selectors)))
            or any("/" in name or name == ".." for name in (task.name, task.component.name))
        ):
            raise UsageError(
                f"The task {task.name} has a name, an executor or an input that a local run does "
                "not support.",
                fix="Run the pipeline on a KFP server.",
            )
        conditions.parse(task.condition)
        if not any(parent.condition or parent.loop for parent in visit.parents):
            compared = [visit.inputs.get(name) for name in conditions.inputs_of(task.condition)]
            if LATER not in compared:
                conditions.holds(task.condition, visit.inputs)
            if not isinstance(task.component.body, graph.Dag):
                _check_required(task.name, task.component, visit.inputs)


def _check_required(name: str, component: Component, inputs: Values) -> None:
    known = {**component.defaults(), **_set(inputs)}
    if unset := [k for k, port in component.inputs.items() if not (port.is_optional or k in known)]:
        raise UsageError(
            f"Step {name} has no value for its input {unset[0]}.",
            fix="Set the parameter, output or field of a loop item that it comes from, or give "
            "the input a default.",
        )


class DagWalk:
    """Runs tasks one after another, except for the items of a loop.

    A step's folder is the path of the groups around it, followed by its component's name. The name
    of a step's job derives from that folder, so a stored run resumes only while it stays the same.
    """

    def __init__(
        self,
        root: Path,
        run_id: str,
        run_step: Callable[[step_io.Step], Values],
        stopping: threading.Event,
    ) -> None:
        self._root, self._run_id, self._run_step, self._stopping = root, run_id, run_step, stopping
        self._errors: list[Error] = []
        now = f"{datetime.datetime.now(datetime.timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        self._placeholders = {
            **{f"pipeline_job_{key}": run_id for key in ("uuid", "name", "resource_name")},
            **{f"pipeline_job_{key}_time_utc": now for key in ("create", "schedule")},
            "pipeline_root": str(root.parent),
            "workspace_path": str(root / "workspace"),
        }

    def run(self, pipeline: Component, values: Values) -> dict[str, object]:
        """Return the pipeline's outputs, or log the earlier errors and raise the last one."""
        (self._root / "workspace").mkdir(parents=True, exist_ok=True)
        defaults, inputs = pipeline.defaults(), {}
        workspace = {"workspace_path": self._placeholders["workspace_path"]}
        for name, value in {**defaults, **_set(values)}.items():
            # A server leaves placeholders alone in a value that the run was given.
            known = self._placeholders if value == defaults.get(name) else workspace
            inputs[name] = placeholders.fill(value, known)
        result = self._dag(pipeline, inputs, _Scope(self._root))
        if self._stopping.is_set():
            raise Stopped("The run was stopped.")
        if result.error:
            for error in self._errors[:-1]:
                error.log()
            raise self._errors[-1]
        outputs = pipeline.outputs.items()
        return {name: step_io.typed(result.outputs.get(name), port) for name, port in outputs}

    def _dag(self, component: Component, inputs: Values, scope: _Scope) -> _Result:
        assert isinstance(component.body, graph.Dag)
        done: dict[str, _Result] = {}
        for task in component.body.tasks:
            error = _first_error(done[name] for name in task.after)
            if self._stopping.is_set():
                return _Result(error=Stopped("The run was stopped."))
            if error and not task.runs_after_failure:
                done[task.name] = _Result(error=error)
                continue
            try:
                done[task.name] = self._task(task, self._inputs(task, inputs, done, scope), scope)
            except Error as failure:
                if scope.in_loop and not self._stopping.is_set():  # Other items may run for hours.
                    failure.message = f"In {self._name(task, scope)}: {failure.message}"
                    failure.log()
                self._errors.append(failure)
                done[task.name] = _Result(error=failure)
        if error := _first_error(done.values()):
            return _Result(error=error)
        outputs = {
            name: done[each.task].outputs[each.key]
            for name, candidates in component.body.outputs.items()
            for each in candidates
            if each.task in done and each.key in done[each.task].outputs
        }
        return _Result(outputs)

    def _inputs(
        self, task: Task, parent: Values, done: Mapping[str, _Result], scope: _Scope
    ) -> Values:
        given: dict[str, object] = {}
        constants = task.component.defaults()
        for name, source in task.inputs.items():
            if isinstance(source, graph.Constant):
                constants[name] = source.value
            elif isinstance(source, graph.ParentInput):
                given[name] = source.read(parent)
            elif isinstance(source, graph.TaskOutput):
                given[name] = done[source.task].outputs.get(source.key)
            else:
                error = done.get(source.task, _Result()).error
                given[name] = {
                    "state": "FAILED" if error else "SUCCEEDED",
                    "pipelineJobResourceName": self._run_id,
                    "pipelineTaskName": source.task,
                    "error": {"code": 1, "message": error.message} if error else {},
                }
        # Only what the pipeline's author wrote is filled in. A step's output stays text.
        known = self._known(task, {**given, **constants, **_set(given)}, scope)
        filled = {name: placeholders.fill(value, known) for name, value in constants.items()}
        return {**filled, **_set(given)}

    def _known(self, task: Task, inputs: Values, scope: _Scope) -> Values:
        folder = _folder(task, scope)
        return {
            **self._placeholders,
            **placeholders.of_task(task.component, inputs, folder),
            "pipeline_task_name": task.name,
            "pipeline_task_uuid": str(uuid.uuid5(uuid.NAMESPACE_URL, str(folder))),
        }

    def _name(self, task: Task, scope: _Scope) -> str:
        return _folder(task, scope).relative_to(self._root).as_posix()

    def _task(self, task: Task, inputs: Values, scope: _Scope) -> _Result:
        if not conditions.holds(task.condition, inputs):
            return _Result()
        component, scope = task.component, replace(scope, retry=task.retry or scope.retry)
        if task.loop:
            return self._loop(task, inputs, scope)
        if isinstance(component.body, graph.Dag):
            return self._dag(component, inputs, replace(scope, folder=_folder(task, scope)))
        name = self._name(task, scope)
        _check_required(name, component, inputs)
        if isinstance(component.body, graph.Importer):
            metadata = placeholders.fill(component.body.metadata, self._known(task, inputs, scope))
            copies = self._root / "workspace/.artifacts"
            copy = copies / name if component.body.to_workspace else None
            return _Result(step_io.import_artifact(component, str(inputs["uri"]), metadata, copy))
        step = step_io.Step(name, _folder(task, scope), component, inputs, scope.in_loop)
        return _Result(self._retrying(step, scope.retry) if scope.retry else self._run_step(step))

    def _retrying(self, step: step_io.Step, retry: graph.Retry) -> Values:
        delay = min(retry.delay, retry.max_delay)
        for attempt in range(retry.count):
            try:
                return self._run_step(replace(step, attempt=attempt))
            except Error as error:
                if self._stopping.is_set():
                    raise
                error.log()
                logger.info(f"Retry {attempt + 1} of {retry.count} of {step.name} in {delay:g} s.")
                if self._stopping.wait(delay):
                    raise
                delay = min(delay * retry.factor, retry.max_delay)
        return self._run_step(replace(step, attempt=retry.count))

    def _loop(self, task: Task, inputs: Values, scope: _Scope) -> _Result:
        assert task.loop
        if (iterations := task.iterations(inputs)) is None:
            raise UsageError(f"The items of {task.name} are not a list.", fix="Loop over a list.")
        results = [_Result()] * len(iterations)
        pending: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        width = min(task.loop.parallelism or DEFAULT_PARALLELISM, len(iterations))
        for index in (*range(len(iterations)), *[None] * width):
            pending.put(index)
        item_input, is_constant = task.loop.item_input, isinstance(task.loop.items, graph.Constant)

        def work() -> None:
            while (index := pending.get()) is not None:
                own = dict(iterations[index])
                if is_constant:
                    own[item_input] = placeholders.fill(own[item_input], self._placeholders)
                inner = _Scope(scope.folder / f"{task.name}-iteration-{index}", True, scope.retry)
                results[index] = self._dag(task.component, own, inner)

        workers = [in_thread(work) for _ in range(width)]
        if crashes := [crash for worker in workers if (crash := worker.exception())]:
            raise crashes[0]
        if error := _first_error(results):
            return _Result(error=error)
        return _Result({name: _collect(name, task, results) for name in task.component.outputs})


def in_thread(function: Callable[[], T]) -> "Future[T]":
    """Start a call in a new thread. A thread pool would refuse once the main thread has ended."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[call]).start()
    return future


def _collect(name: str, loop: Task, results: list[_Result]) -> list[object]:
    """Do the work of `dsl.Collected`, which flattens the artifacts of nested loops."""
    values = [each.outputs[name] for each in results if name in each.outputs]
    if not loop.component.outputs[name].is_artifact:
        return values
    return list(itertools.chain(*(each if isinstance(each, list) else [each] for each in values)))


def _folder(task: Task, scope: _Scope) -> Path:
    is_group = isinstance(task.component.body, graph.Dag)
    return scope.folder / task.name if is_group else step_folder(scope.folder, task.component.name)


def step_folder(parent: Path, name: str) -> Path:
    """Return a step's folder. A run of 0.1.0 has numbers for the branches of `retrain`."""
    if not parent.parent.name.startswith("condition-branches-retrain"):
        return parent / name
    stored = parent.parents[1].glob(f"condition-branches-[0-9]*/condition-[0-9]*/{name}")
    return next(stored, parent / name)


def _first_error(results: Iterable[_Result]) -> Error | None:
    return next((each.error for each in results if each.error), None)


def _set(values: Values) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}

"""A compiled pipeline as dataclasses, and the rules by which values move through it."""

import functools
import graphlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from google.protobuf.json_format import MessageToDict

from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError

if TYPE_CHECKING:
    from kfp.pipeline_spec import pipeline_spec_pb2 as pb

Values = Mapping[str, object]  # Parameters and artifacts by name. None means that one is unset.

FIELD_SELECTOR = re.compile(r'parseJson\(string_value\)\["(.*)"\]')
_CHANNEL = "pipelinechannel--"  # The prefix of a value that is passed into a group.
FIELD = "-subvar-"  # For a field in an f-string, the compiler names an input that nothing sets.
_MAX_ITEMS = 1000  # Loops in loops multiply. A step checks its own item in any case.


@dataclass(frozen=True)
class Constant:
    value: object


@dataclass(frozen=True)
class ParentInput:
    name: str
    selector: str = ""  # A CEL expression, which the compiler uses for a field of a loop item.

    def read(self, parent: Values, missing: object = None) -> object:
        name, field = self.name, None
        selected = FIELD_SELECTOR.fullmatch(self.selector)
        if selected and not name.endswith(FIELD + selected[1]):
            field = selected[1]
        elif name not in parent and FIELD in name:
            name, _, field = name.rpartition(FIELD)
        value = parent.get(name, missing)
        if field is None:
            return value
        try:
            item = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            return missing
        return item.get(field, missing) if isinstance(item, dict) else missing


@dataclass(frozen=True)
class TaskOutput:
    task: str
    key: str


@dataclass(frozen=True)
class FinalStatus:
    task: str


Source = Constant | ParentInput | TaskOutput | FinalStatus


@dataclass(frozen=True)
class Port:
    """An input or output that a component declares."""

    type: str  # Such as "NUMBER_DOUBLE" for a parameter, or "system.Model" for an artifact.
    is_artifact: bool = False
    is_optional: bool = False
    default: object = None


@dataclass(frozen=True)
class Container:
    label: str
    image: str
    command: tuple[str, ...]
    args: tuple[str, ...]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Importer:
    metadata: Values
    to_workspace: bool


@dataclass(frozen=True)
class Dag:
    tasks: tuple["Task", ...]  # Each comes after the tasks that it depends on.
    outputs: Mapping[str, tuple[TaskOutput, ...]]  # A `dsl.OneOf` has several candidates.


@dataclass(frozen=True)
class Component:
    name: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    body: Container | Importer | Dag | None  # None is a kind of executor that we do not know.

    @property
    def tasks(self) -> tuple["Task", ...]:
        return self.body.tasks if isinstance(self.body, Dag) else ()

    def defaults(self) -> dict[str, object]:
        return {name: p.default for name, p in self.inputs.items() if p.default is not None}


@dataclass(frozen=True)
class Loop:
    items: Constant | ParentInput  # Here a `ParentInput` names an input of the loop's own task.
    item_input: str
    parallelism: int  # 0 sets no limit.


@dataclass(frozen=True)
class Retry:
    count: int
    delay: float
    factor: float
    max_delay: float


@dataclass(frozen=True)
class Task:
    name: str
    component: Component
    inputs: Mapping[str, Source]
    after: tuple[str, ...]
    condition: str  # A CEL expression over the task's inputs, or "".
    runs_after_failure: bool  # True for an exit task, and after `ignore_upstream_failure`.
    loop: Loop | None
    retry: Retry | None

    def iterations(self, inputs: Values) -> list[Values] | None:
        """Return the inputs of each iteration of this loop, or None if its items are no list."""
        assert self.loop
        source = self.loop.items
        items = source.value if isinstance(source, Constant) else source.read(inputs)
        try:
            items = json.loads(items) if isinstance(items, str) else items or []
        except ValueError:
            return None
        if not isinstance(items, list):
            return None
        name = self.loop.item_input
        shared = {key: each for key, each in inputs.items() if not key.startswith(name + FIELD)}
        return [{**shared, name: item} for item in items]


@dataclass(frozen=True)
class Visit:
    task: Task
    inputs: Values  # `LATER` stands for what only a run can tell.
    parents: tuple[Task, ...]  # The conditions, loops and inner pipelines around it.


def visit(root: Component, values: Values, *, with_items: bool = False) -> Iterator[Visit]:
    """Yield every task with the inputs that are known before a run, and run nothing.

    `with_items` yields a loop's tasks again for each item that is known.
    """
    budget = iter(range(_MAX_ITEMS if with_items else 0))

    def walk(component: Component, known: Values, parents: tuple[Task, ...]) -> Iterator[Visit]:
        for task in sorted(component.tasks, key=lambda task: task.name):
            inputs = {key: _known(source, known) for key, source in task.inputs.items()}
            yield Visit(task, inputs, parents)
            defaults = task.component.defaults().items()
            inner = {**inputs, **{key: each for key, each in defaults if inputs.get(key) is None}}
            yield from walk(task.component, inner, (*parents, task))
            iterations = task.iterations(inner) if task.loop else None
            for each, _ in zip(iterations or (), budget, strict=False):
                yield from walk(task.component, each, (*parents, task))

    return walk(root, values, ())


def _known(source: Source, parent: Values) -> object:
    if isinstance(source, Constant):
        is_placeholder = isinstance(source.value, str) and source.value.startswith("{{$")
        return LATER if is_placeholder else source.value
    return source.read(parent, LATER) if isinstance(source, ParentInput) else LATER


def parse(spec: "pb.PipelineSpec") -> Component:
    """Return the pipeline as one component, which holds all the others."""
    from kfp.pipeline_spec.pipeline_spec_pb2 import ParameterType

    executors = MessageToDict(spec.deployment_spec).get("executors", {})

    def ports(declared: "pb.ComponentInputsSpec | pb.ComponentOutputsSpec") -> dict[str, Port]:
        found = {}
        for name, each in sorted(declared.parameters.items()):
            fields = MessageToDict(each)
            kind = ParameterType.ParameterTypeEnum.Name(each.parameter_type)
            default = params.restore_ints(fields.get("defaultValue"))
            found[name] = Port(kind, False, "isOptional" in fields, default)
        for name, each in sorted(declared.artifacts.items()):
            is_optional = getattr(each, "is_optional", False)
            found[name] = Port(each.artifact_type.schema_title, True, is_optional)
        return found

    def component(name: str, given: "pb.ComponentSpec") -> Component:
        executor = executors.get(given.executor_label, {})
        inputs, outputs = ports(given.input_definitions), ports(given.output_definitions)
        body: Container | Importer | Dag | None = None
        if given.HasField("dag"):
            own = sorted(given.dag.tasks.items())
            tasks = {key: _task(key, each, named(each.component_ref.name)) for key, each in own}
            tasks = {key: _completed(each, tasks, set(inputs)) for key, each in tasks.items()}
            order = graphlib.TopologicalSorter({key: each.after for key, each in tasks.items()})
            ordered = tuple(tasks[key] for key in order.static_order())
            body = Dag(ordered, _outputs(given.dag.outputs))
        elif (fields := executor.get("container")) is not None:
            command, args = tuple(fields.get("command", ())), tuple(fields.get("args", ()))
            env = {each["name"]: each.get("value", "") for each in fields.get("env", ())}
            body = Container(given.executor_label, fields.get("image", ""), command, args, env)
        elif (fields := executor.get("importer")) is not None:
            body = Importer(fields.get("metadata", {}), fields.get("downloadToWorkspace", False))
        return Component(name, inputs, outputs, body)

    @functools.cache
    def named(name: str) -> Component:
        if name not in spec.components:
            raise KeyError(name)
        return component(name.removeprefix("comp-"), spec.components[name])

    try:
        return component(spec.pipeline_info.name, spec.root)
    except (graphlib.CycleError, RecursionError, KeyError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else "its tasks form a cycle"
        raise UsageError(
            f"The compiled pipeline is malformed: {problem}.", fix="Compile it again."
        ) from error


def _task(name: str, task: "pb.PipelineTaskSpec", component: Component) -> Task:
    inputs: dict[str, Source] = {}
    for key, each in sorted(task.inputs.parameters.items()):
        if each.HasField("runtime_value"):
            inputs[key] = Constant(MessageToDict(each.runtime_value.constant))
        elif each.HasField("task_output_parameter"):
            output = each.task_output_parameter
            inputs[key] = TaskOutput(output.producer_task, output.output_parameter_key)
        elif each.HasField("task_final_status"):
            inputs[key] = FinalStatus(each.task_final_status.producer_task)
        else:
            selector = each.parameter_expression_selector
            inputs[key] = ParentInput(each.component_input_parameter, selector)
    for key, each in sorted(task.inputs.artifacts.items()):
        if each.HasField("task_output_artifact"):
            output = each.task_output_artifact
            inputs[key] = TaskOutput(output.producer_task, output.output_artifact_key)
        else:
            inputs[key] = ParentInput(each.component_input_artifact)

    loop, limit = None, task.iterator_policy.parallelism_limit
    if task.HasField("parameter_iterator"):
        items = task.parameter_iterator.items
        source = Constant(items.raw) if items.raw else ParentInput(items.input_parameter)
        loop = Loop(source, task.parameter_iterator.item_input, limit)
    elif task.HasField("artifact_iterator"):
        iterator = task.artifact_iterator
        loop = Loop(ParentInput(iterator.items.input_artifact), iterator.item_input, limit)

    retry, policy = None, task.retry_policy
    if policy.max_retry_count > 0:
        longest = policy.backoff_max_duration.seconds or 3600
        delay, factor = policy.backoff_duration.seconds, policy.backoff_factor or 2
        retry = Retry(policy.max_retry_count, delay, factor, longest)
    trigger = task.trigger_policy
    always = trigger.strategy == trigger.ALL_UPSTREAM_TASKS_COMPLETED
    after = tuple(task.dependent_tasks)
    return Task(name, component, inputs, after, trigger.condition, always, loop, retry)


def _completed(task: Task, siblings: Mapping[str, Task], declared: set[str]) -> Task:
    """Add the inputs and dependencies that the compiler leaves out of a group's task.

    It does so for a field of an item in an f-string, and for a loop that never reads its item.
    """
    inputs = dict(task.inputs)
    for inner in task.component.tasks:
        for name in (each.name for each in inner.inputs.values() if isinstance(each, ParentInput)):
            if name.startswith(_CHANNEL) and name not in inputs:
                bare = name.removeprefix(_CHANNEL)
                outputs = (
                    TaskOutput(k, key) for k, t in siblings.items() for key in t.component.outputs
                )
                output = next((each for each in outputs if f"{each.task}-{each.key}" == bare), None)
                inputs[name] = output or ParentInput(bare if bare in declared else name)
    producers = {each.task for each in inputs.values() if isinstance(each, TaskOutput)}
    return replace(task, inputs=inputs, after=tuple(sorted({*task.after, *producers})))


def _outputs(outputs: "pb.DagOutputsSpec") -> dict[str, tuple[TaskOutput, ...]]:
    found = {}
    for key, each in outputs.parameters.items():
        choices = each.value_from_oneof.parameter_selectors or [each.value_from_parameter]
        found[key] = tuple(TaskOutput(c.producer_subtask, c.output_parameter_key) for c in choices)
    for key, each in outputs.artifacts.items():
        choices = each.artifact_selectors
        found[key] = tuple(TaskOutput(c.producer_subtask, c.output_artifact_key) for c in choices)
    return found

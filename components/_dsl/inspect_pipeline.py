"""Finds our steps in a compiled pipeline, with as much of their arguments as is known."""

import base64
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from kfp_trainjob.components._dsl.component import step_of
from kfp_trainjob.components.config import argument_template, fields, step_table
from kfp_trainjob.components.config.fields import Arguments
from kfp_trainjob.components.config.site import Site, from_settings
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard

_MAX_ITEMS = 1000  # Loops in loops multiply. A step checks its own item in any case.


@dataclass(frozen=True)
class PlannedStep:
    task: str
    kind: str  # Such as "train".
    inputs: Mapping[str, Any]
    image: str
    conditional: bool  # It may never run, and its values may be meant for that case.
    executor: str = ""
    variables: tuple[str, ...] = ()  # The names of those that its container is given.

    @property
    def definition(self) -> step_table.StepDefinition:
        return step_table.named(self.kind)

    @property
    def site(self) -> str:
        return argument_template.read_site(self.inputs)

    def compiled_site(self) -> Site:
        return from_settings(params.decode(self.site or "{}", "site"))

    @property
    def code(self) -> bytes:
        code = self.inputs.get("code")
        return base64.b64decode(code) if isinstance(code, str) else b""

    def arguments(self) -> Arguments:
        """Return them checked, with `LATER` for what an earlier step or a loop supplies."""
        if self._template is None:
            return self.definition.arguments_type()
        inputs = {name: params.map_leaves(v, _unless_pasted) for name, v in self.inputs.items()}
        return self.definition.parse(argument_template.read_arguments(self.definition, inputs))

    def check_values(self) -> None:
        """Make the checks that hold even for a step that will not run."""
        try:
            template = params.decode(self._template or "{}", "arguments")
            given = argument_template.fill(template, self.inputs)
        except (UsageError, TypeError, ValueError):
            given = {}  # A loop's item lacks a field, which matters only if the step runs.
        fields.check_values(given)
        typed = argument_template.typed_inputs(self.definition)
        secret_guard.check({name: self.inputs.get(name) for name in [*typed, "storage"]})

    @property
    def _template(self) -> str | None:
        """Return None where the run decides it."""
        text = _unless_pasted(self.inputs.get("arguments", "{}"))
        return text if isinstance(text, str) else None


def _unless_pasted(value: object) -> object:
    """Return `LATER` for a string that KFP will paste a value into."""
    return LATER if isinstance(value, str) and "{{$" in value else value


def kind_of(container: Mapping[str, Any]) -> str:
    """Return which of our steps a container runs, if any."""
    return step_of(container.get("command", []))


def steps(spec: Any, values: Mapping[str, Any], *, with_items: bool = False) -> list[PlannedStep]:
    """Parameters that `values` lacks count as not known yet.

    `with_items` lists a loop's steps again for each item that is known.
    """
    executors = json_format.MessageToDict(spec.deployment_spec).get("executors", {})
    listed = itertools.count()

    def is_ours(branch: Any) -> bool:
        labels = (
            spec.components[t.component_ref.name].executor_label for t in branch.dag.tasks.values()
        )
        kinds = (kind_of(executors[label].get("container", {})) for label in labels if label)
        return any(step_table.named(kind).ends_own_branch for kind in kinds if kind)

    def walk(dag: Any, known: Mapping[str, Any], conditional: bool) -> Iterator[PlannedStep]:
        for name in sorted(dag.tasks):
            task = dag.tasks[name]
            component = spec.components[task.component_ref.name]
            inputs = {key: _value(source, known) for key, source in task.inputs.parameters.items()}
            # The branches of `retrain` are ours, and their values are meant for every run.
            maybe = conditional or (bool(task.trigger_policy.condition) and not is_ours(component))
            if component.HasField("dag"):
                yield from walk(component.dag, inputs, maybe)
                for item in _items(task, inputs) if with_items else ():
                    if next(listed) < _MAX_ITEMS:
                        own = {**inputs, task.parameter_iterator.item_input: item}
                        yield from walk(component.dag, own, maybe)
                continue
            container = executors[component.executor_label].get("container", {})
            if kind := kind_of(container):
                names = tuple(each["name"] for each in container.get("env", []))
                image, label = container["image"], component.executor_label
                yield PlannedStep(name, kind, inputs, image, maybe, label, names)

    found = walk(spec.root.dag, values, False)
    return sorted(found, key=lambda step: step.kind != "train")


def _items(task: Any, inputs: Mapping[str, Any]) -> list[Any]:
    source = task.parameter_iterator.items
    items = json.loads(source.raw) if source.raw else inputs.get(source.input_parameter)
    return items if isinstance(items, list) else []


def _value(source: Any, known: Mapping[str, Any]) -> Any:
    if source.HasField("runtime_value"):
        value = json_format.MessageToDict(source.runtime_value.constant)
        is_placeholder = isinstance(value, str) and value.startswith("{{$")
        return LATER if is_placeholder else value
    if source.HasField("component_input_parameter") and not source.parameter_expression_selector:
        return known.get(source.component_input_parameter, LATER)
    return LATER

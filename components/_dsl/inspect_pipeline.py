"""Finds our steps in a compiled pipeline, with as much of their arguments as is known."""

import base64
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from kfp_trainjob.components.config import argument_template, step_arguments
from kfp_trainjob.components.config.site import Site, from_settings
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError

_MAX_ITEMS = 1000  # Loops in loops multiply. A step checks its own item in any case.
_RETRAINS = re.compile(
    r"!?\(?inputs\.parameter_values\['[\w-]*fingerprint(-\d+)?-changed'\] == true\)?"
)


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
    def site(self) -> str:
        site = self.inputs.get("site")
        return site if isinstance(site, str) else ""

    def compiled_site(self) -> Site:
        return from_settings(params.decode(self.site or "{}", "site"))

    @property
    def code(self) -> bytes:
        code = self.inputs.get("code")
        return base64.b64decode(code) if isinstance(code, str) else b""

    def arguments(self) -> step_arguments.Arguments | None:
        """Checked, with `LATER` for what an earlier step or a loop supplies."""
        given = self._given()
        return None if given is None else step_arguments.check(self.kind, given)

    def check_values(self) -> None:
        """Make the checks that hold even for a step that will not run."""
        try:
            given = self._given()
        except (UsageError, TypeError, ValueError):
            return  # A loop's item lacks a field, which matters only if the step runs.
        step_arguments.check_values(given or {})

    def _given(self) -> dict[str, Any] | None:
        text = self.inputs.get("arguments", "{}")
        if text is LATER or "{{$" in text:
            return None
        return argument_template.fill(params.decode(text, "arguments"), self.inputs)


def kind_of(container: Mapping[str, Any]) -> str:
    """Return which of our steps a container runs, if any."""
    ours = re.search(r'run_step\("(\w+)"', " ".join(container.get("command", [])))
    return ours[1] if ours else ""


def steps(spec: Any, values: Mapping[str, Any], *, with_items: bool = False) -> list[PlannedStep]:
    """Parameters that `values` lacks count as not known yet.

    `with_items` lists a loop's steps again for each item that is known.
    """
    executors = json_format.MessageToDict(spec.deployment_spec).get("executors", {})
    listed = itertools.count()

    def walk(dag: Any, known: Mapping[str, Any], conditional: bool) -> Iterator[PlannedStep]:
        for name in sorted(dag.tasks):
            task = dag.tasks[name]
            component = spec.components[task.component_ref.name]
            inputs = {key: _value(source, known) for key, source in task.inputs.parameters.items()}
            # The branches of `retrain` are ours, and their values are meant for every run.
            condition = task.trigger_policy.condition
            maybe = conditional or (bool(condition) and not _RETRAINS.fullmatch(condition))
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

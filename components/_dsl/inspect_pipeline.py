"""Finds our steps in a compiled pipeline, with as much of their arguments as is known."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kfp_trainjob.components._dsl import task_graph
from kfp_trainjob.components.config import argument_template, step_arguments
from kfp_trainjob.components.config.site import Site, from_settings
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError

if TYPE_CHECKING:
    from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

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


def steps(
    spec: "PipelineSpec", values: task_graph.Values, *, with_items: bool = False
) -> list[PlannedStep]:
    """Return our steps, those that train first. A parameter not in `values` is not known yet.

    `with_items` lists a loop's steps again for each item that is known.
    """
    found = []
    for visit in task_graph.visit(task_graph.parse(spec), values, with_items=with_items):
        task, container = visit.task, visit.task.component.body
        if isinstance(container, task_graph.Container) and (kind := kind_of(vars(container))):
            # The branches of `retrain` are ours, and their values are meant for every run.
            conditions = [each.condition for each in (*visit.parents, task) if each.condition]
            maybe = not all(map(_RETRAINS.fullmatch, conditions))
            ports = task.component.inputs
            inputs = {
                name: value
                for name, value in visit.inputs.items()
                if not (name in ports and ports[name].is_artifact)
            }
            label, names = container.label, tuple(container.env)
            found.append(PlannedStep(task.name, kind, inputs, container.image, maybe, label, names))
    return sorted(found, key=lambda step: step.kind != "train")

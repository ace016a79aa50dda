"""Looks for secrets in a pipeline as a whole: its defaults, its constants and other components."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from kfp_trainjob.components._dsl import inspect_pipeline
from kfp_trainjob.components._dsl.component import step_of
from kfp_trainjob.contract import params
from kfp_trainjob.contract.secrets import secret_guard


def check(spec: Any) -> None:
    executors = json_format.MessageToDict(spec.deployment_spec).get("executors", {})
    ours = {
        label
        for label, each in executors.items()
        if step_of(each.get("container", {}).get("command", []))
    }
    secret_guard.check({"description": spec.pipeline_info.description}, "the pipeline's ")
    for component in (spec.root, *spec.components.values()):
        secret_guard.check(_defaults(component), "the default of the parameter ")
        for name, task in component.dag.tasks.items():
            if spec.components[task.component_ref.name].executor_label not in ours:
                secret_guard.check(_constants(task), f"in the step {name}, ")
    for label in sorted(executors.keys() - ours):
        _check_executor(label.removeprefix("exec-"), executors[label])
    check_values(spec, _defaults(spec.root))


def check_values(spec: Any, values: Mapping[str, Any]) -> None:
    """Check what each of our steps gets of the parameters, whether or not it will run."""
    for step in inspect_pipeline.steps(spec, values, with_items=True):
        step.check_values()


def _defaults(component: Any) -> dict[str, Any]:
    return {
        name: params.restore_ints(json_format.MessageToDict(each.default_value))
        for name, each in sorted(component.input_definitions.parameters.items())
        if each.HasField("default_value")
    }


def _constants(task: Any) -> dict[str, Any]:
    found = {
        name: json_format.MessageToDict(source.runtime_value.constant)
        for name, source in sorted(task.inputs.parameters.items())
        if source.HasField("runtime_value")
    }
    with contextlib.suppress(ValueError):
        found["items"] = json.loads(task.parameter_iterator.items.raw)
    return found


def _check_executor(name: str, executor: dict[str, Any]) -> None:
    container = dict(executor.get("container", {}))
    command = container.get("command", [])
    if any("ephemeral_component.py" in word for word in command):
        *container["command"], source = command
        secret_guard.check_files({f"the source of {name}.py": source.encode()})
    secret_guard.check(container or executor, f"in the step {name}, ")


@functools.cache
def guard() -> None:
    """Check from now on each pipeline with a step of ours, also under KFP's own compiler."""
    from kfp.compiler import pipeline_spec_builder as builder

    create, override = builder.create_pipeline_spec, builder.modify_pipeline_spec_with_override

    def checked(spec: Any) -> Any:
        if inspect_pipeline.steps(spec, {}):
            check(spec)
        return spec

    def create_checked(**given: Any) -> Any:
        spec, platform = create(**given)
        return checked(spec), platform

    def override_checked(**given: Any) -> Any:
        spec = override(**given)
        return checked(spec) if given.get("pipeline_parameters") else spec

    builder.create_pipeline_spec = create_checked
    builder.modify_pipeline_spec_with_override = override_checked

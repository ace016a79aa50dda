"""Corrects how `kfp.local` feeds conditions and loops.

It guesses a value's source from the value's name. So it skips a true condition on a named output,
cannot loop over one, and gives a loop's body the item in place of every upstream output. Here each
value comes from where the task's own inputs say.
"""

import ast
import contextlib
import copy
import json
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from google.protobuf import json_format
from kfp.local import io
from kfp.local.orchestrator import enhanced_dag_orchestrator as orchestrator
from kfp.local.orchestrator import task_spec_utils
from kfp.local.orchestrator.orchestrator_utils import OrchestratorUtils

from kfp_trainjob.contract.errors import UsageError

_INPUT = re.compile(r"inputs\.parameter_values\['([^']+)'\]")
_Evaluator = orchestrator.ConditionEvaluator
_stock_loop = orchestrator._run_parallel_for_task
_stock_arguments = task_spec_utils.build_nested_dag_arguments


@contextlib.contextmanager
def corrected(spec: Any) -> Iterator[Any]:
    """Yields the pipeline to run while the corrections hold."""
    spec, conditional = copy.deepcopy(spec), []
    # The evaluator is given only a condition's text, so that becomes the number of its task.
    for component in [spec.root, *spec.components.values()]:
        for task in component.dag.tasks.values() if component.HasField("dag") else ():
            if task.trigger_policy.condition:
                conditional.append(copy.deepcopy(task))
                task.trigger_policy.condition = str(len(conditional) - 1)

    def evaluate(number: str, store: Any, **options: Any) -> bool:
        return _holds(conditional[int(number)], store, options)

    with (
        mock.patch.object(_Evaluator, "evaluate_condition", staticmethod(evaluate)),
        mock.patch.object(orchestrator, "_run_parallel_for_task", _loop),
        mock.patch.object(task_spec_utils, "create_parameter_loop_iteration_task_spec", _iteration),
        mock.patch.object(task_spec_utils, "build_nested_dag_arguments", _group_arguments),
        # Or two uses of one inner pipeline would share a folder, and so a job.
        mock.patch.object(task_spec_utils, "get_nested_pipeline_resource_name", _nested_name),
        mock.patch.object(OrchestratorUtils, "get_dag_output_artifacts", staticmethod(_artifacts)),
    ):
        yield spec


def _values(task: Any, store: Any) -> dict[str, Any]:
    """For an f-string, the compiler lists an inner loop's item as an outer group's input too."""
    values = {}
    for kind in ("parameters", "artifacts"):
        for name, source in getattr(task.inputs, kind).items():
            one = type(task.inputs)()
            getattr(one, kind)[name].CopyFrom(source)
            with contextlib.suppress(ValueError):
                values.update(OrchestratorUtils.make_task_arguments(one, store))
    return values


def _group_arguments(*, task_spec: Any, io_store: Any, **rest: Any) -> dict[str, Any]:
    values, known = _values(task_spec, io_store), copy.deepcopy(task_spec)
    for name in task_spec.inputs.parameters.keys() - values.keys():
        del known.inputs.parameters[name]
    declared = rest["component_spec"].input_definitions.parameters
    for name in declared.keys() - values.keys():
        if not declared[name].HasField("default_value"):
            known.inputs.parameters[name].runtime_value.constant.null_value = 0
    # The stock function leaves out the artifacts of a group that has no parameter.
    return {**values, **_stock_arguments(task_spec=known, io_store=io_store, **rest)}


def _holds(task: Any, store: Any, options: dict[str, Any]) -> bool:
    values, own = _values(task, store), io.IOStore()

    def bind(match: re.Match[str]) -> str:
        own.put_parent_input(f"v{match.start()}", values[match[1]])
        return f"inputs.parameter_values['v{match.start()}']"

    try:
        text = _INPUT.sub(bind, task.trigger_policy.condition)
        expression, bound = _Evaluator._prepare_condition(text, own, **options)
        return bool(_Evaluator._evaluate_node(ast.parse(expression, mode="eval").body, bound))
    except (SyntaxError, TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise UsageError(
            f"The condition {task.trigger_policy.condition} cannot be decided for {values}.",
            fix="Compare values that are set, and of one type.",
        ) from error


def _loop(*, task_name: str, task_spec: Any, io_store: Any, components: Any, **rest: Any) -> bool:
    if task_spec.HasField("parameter_iterator"):
        task_spec = copy.deepcopy(task_spec)
        items = task_spec.parameter_iterator.items
        if items.HasField("input_parameter"):
            given = _values(task_spec, io_store)[items.input_parameter]
            items.raw = given if isinstance(given, str) else json.dumps(given or [])
        if not json.loads(items.raw):
            outputs = components[task_spec.component_ref.name].output_definitions
            for key in [*outputs.parameters, *outputs.artifacts]:
                io_store.put_task_output(task_name, key, [])
    named = {"task_name": task_name, "task_spec": task_spec, "components": components}
    return bool(_stock_loop(io_store=io_store, **named, **rest))


def _iteration(loop: Any, item: Any, _name: str) -> Any:
    task = copy.deepcopy(loop)
    holder = task.inputs.parameters[loop.parameter_iterator.item_input]
    json_format.ParseDict(item, holder.runtime_value.constant)
    task.ClearField("parameter_iterator")
    return task


def _artifacts(dag_outputs_spec: Any, io_store: Any) -> dict[str, Any]:
    """The stock function knows no `dsl.OneOf`, of whose branches one has run."""

    def first(one: Any, *others: Any) -> Any:
        try:
            return io_store.get_task_output(one.producer_subtask, one.output_artifact_key)
        except ValueError:
            if not others:
                raise
        return first(*others)

    return {
        key: first(*each.artifact_selectors) for key, each in dag_outputs_spec.artifacts.items()
    }


def _nested_name(task_name: str, pipeline_resource_name: str) -> str:
    return f"{pipeline_resource_name}/{task_name}"

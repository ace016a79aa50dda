"""Reads `-p NAME=VALUE` by the types that the pipeline declares."""

import functools
import json
import math
from collections.abc import Container, Sequence
from typing import Any

from google.protobuf import json_format
from kfp.pipeline_spec.pipeline_spec_pb2 import ParameterType

from kfp_trainjob.client import portability_checks
from kfp_trainjob.components._dsl import inspect_pipeline, pipeline_secret_scan
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util import kfp_macros
from kfp_trainjob.contract.util.log import logger

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    "NUMBER_INTEGER": "a whole number (up to 2^53, which is all that KFP carries)",
    "NUMBER_DOUBLE": "a number, with a point for decimals",
    "BOOLEAN": "true or false",
    "LIST": 'a list, such as a,b or ["a", "b"]',
    "STRUCT": 'a JSON object, such as {"a": 1}',
}


def resolve(spec: Any, given: Sequence[str]) -> dict[str, Any]:
    """A value for every parameter of the pipeline. An unset optional one is None."""
    inputs = spec.root.input_definitions
    declared = inputs.parameters
    values: dict[str, Any] = {}
    for assignment in given:
        name, (_, found, text) = _name(assignment, declared), assignment.partition("=")
        secret_guard.check({name: text}, "the parameter ")
        if not found:
            raise UsageError(f"-p {assignment} has no value.", fix="Write it as -p NAME=VALUE.")
        if name not in declared:
            raise UsageError(
                f"The pipeline has no parameter {name!r}.", fix=choices(name, declared)
            )
        kind = ParameterType.ParameterTypeEnum.Name(declared[name].parameter_type)
        try:
            values[name] = parse(text, kind)
        except (ValueError, KeyError, RecursionError) as error:
            raise UsageError(
                f"{name} is {text[:200]!r}.", fix=f"Give {_EXPECTED[kind]}."
            ) from error
    for name in sorted(declared.keys() - values.keys()):
        if declared[name].HasField("default_value"):
            values[name] = json_format.MessageToDict(declared[name].default_value)
        elif declared[name].is_optional:
            values[name] = None
        else:
            raise UsageError(f"The pipeline needs {name}.", fix=f"Add -p {name}=VALUE.")
    secret_guard.check(values, "the parameter ")
    pipeline_secret_scan.check_values(spec, values)
    for name, value in values.items():
        params.map_leaves(value, functools.partial(kfp_macros.refuse_in_path, name=name))
    if needed := [name for name, artifact in inputs.artifacts.items() if not artifact.is_optional]:
        raise UsageError(
            f"The pipeline takes the artifact {needed[0]!r}, which a command line cannot give.",
            fix="Make it a URI in a text parameter.",
        )
    return values


def for_server(pipeline: Any, given: Sequence[str]) -> dict[str, Any]:
    """Those that were given, once each step has accepted them. A server checks only their types."""
    spec = pipeline.pipeline_spec
    values = resolve(spec, given)
    for step in inspect_pipeline.steps(spec, values):
        if not step.conditional:
            step.arguments()
    portability_checks.refuse(pipeline, values)
    named = {_name(assignment, values) for assignment in given}
    for name in sorted(named):
        if macro := kfp_macros.find(json.dumps(values[name])):
            logger.warning(f"{name} holds {macro}, which most KFP servers pass on as it is.")
    return {name: values[name] for name in sorted(named)}


def _name(assignment: str, declared: Container[str]) -> str:
    name = assignment.partition("=")[0]
    return name if name in declared else name.strip().replace("-", "_")


def parse(text: str, kind: str) -> Any:
    if kind == "STRING":
        return text
    if kind == "BOOLEAN":
        return _BOOLEANS[text.strip().lower()]
    value: Any
    if kind == "NUMBER_INTEGER":
        value = int(text)
    elif kind == "NUMBER_DOUBLE":
        value = float(text)
    elif kind == "LIST" and not text.lstrip().startswith("["):
        value = [_item(item.strip()) for item in text.split(",") if item.strip()]
    else:
        value = json.loads(text)
        if not isinstance(value, list if kind == "LIST" else dict):
            raise ValueError(text)
    return params.map_leaves(value, _carried)


def _item(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _carried(leaf: Any) -> Any:
    too_large = type(leaf) is int and abs(leaf) > 2**53
    if too_large or (type(leaf) is float and not math.isfinite(leaf)):
        raise ValueError(leaf)
    return leaf

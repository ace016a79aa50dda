"""Reads a run's parameters, as Python values or as text, by their declared types."""

import functools
import json
import math
import numbers
import os
from collections.abc import Container, Mapping

from google.protobuf import json_format
from kfp.components import BaseComponent
from kfp.pipeline_spec.pipeline_spec_pb2 import ParameterType, PipelineSpec

from kfp_trainjob.client import portability_checks
from kfp_trainjob.components._dsl import inspect_pipeline, pipeline_secret_scan
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util import kfp_macros
from kfp_trainjob.contract.util.log import logger

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "NUMBER_INTEGER": (numbers.Integral,),
    "NUMBER_DOUBLE": (numbers.Real,),
    "BOOLEAN": (bool,),
    "LIST": (list, tuple),
    "STRUCT": (Mapping,),
}
_EXPECTED = {
    "STRING": "a string",
    "NUMBER_INTEGER": "an integer (up to 2^53, which is all that KFP carries)",
    "NUMBER_DOUBLE": "a number, with a point for decimals",
    "BOOLEAN": "true or false",
    "LIST": 'a list, such as a,b or ["a", "b"]',
    "STRUCT": 'a JSON object, such as {"a": 1}',
}


def resolve(spec: PipelineSpec, given: Mapping[str, object]) -> dict[str, object]:
    """Return a value for every parameter of the pipeline. An unset optional one is None."""
    if not isinstance(given, Mapping):
        raise UsageError(
            f"params is a {type(given).__name__}.", fix="Give a dict of names and values."
        )
    inputs = spec.root.input_definitions
    declared = inputs.parameters
    values: dict[str, object] = {}
    for key, value in given.items():
        name, text = _name(key, declared), _as_text(key, value)
        secret_guard.check({name: text}, "the parameter ")
        if name not in declared:
            fix = choices(name, declared)
            raise UsageError(f"The pipeline has no parameter {name!r}.", fix=fix)
        if value is None and not declared[name].HasField("default_value"):
            continue
        kind = ParameterType.ParameterTypeEnum.Name(declared[name].parameter_type)
        try:
            if not isinstance(value, (str, os.PathLike, *_PYTHON_TYPES.get(kind, ()))):
                raise ValueError(text)
            values[name] = parse(text, kind)
        except (ValueError, KeyError, RecursionError) as error:
            shown = repr(text[:200]) if isinstance(value, str) else text[:200]
            raise UsageError(f"{name} is {shown}.", fix=f"Give {_EXPECTED[kind]}.") from error
    for name in sorted(declared.keys() - values.keys()):
        if declared[name].HasField("default_value"):
            values[name] = json_format.MessageToDict(declared[name].default_value)
        elif declared[name].is_optional:
            values[name] = None
        else:
            raise UsageError(
                f"The pipeline needs {name}.", fix=f"Add it to params (-p {name}=VALUE)."
            )
    secret_guard.check(values, "the parameter ")
    pipeline_secret_scan.check_values(spec, values)
    for name, value in values.items():
        params.map_leaves(value, functools.partial(kfp_macros.refuse_in_path, name=name))
    if needed := [name for name, artifact in inputs.artifacts.items() if not artifact.is_optional]:
        raise UsageError(
            f"The pipeline takes the artifact {needed[0]!r}, which only another pipeline can give.",
            fix="Make it a URI in a string parameter.",
        )
    return values


def for_server(pipeline: BaseComponent, given: Mapping[str, object]) -> dict[str, object]:
    """Return the given parameters once each step has accepted them. A server checks only types."""
    spec = pipeline.pipeline_spec
    values = resolve(spec, given)
    for step in inspect_pipeline.steps(spec, values):
        if not step.conditional:
            step.arguments()
    portability_checks.refuse(pipeline, values)
    named = {_name(name, values) for name, value in given.items() if value is not None}
    for name in sorted(named):
        if macro := kfp_macros.find(json.dumps(values[name])):
            logger.warning(f"{name} holds {macro}, which most KFP servers pass on as it is.")
    return {name: values[name] for name in sorted(named)}


def _name(given: str, declared: Container[str]) -> str:
    return given if given in declared else given.strip().replace("-", "_")


def _as_text(name: str, value: object) -> str:
    """Write a value as the command line would have it, so that one parser checks both."""
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # Such as NumPy's.
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    return json.dumps(params.plain(value, name))


def parse(text: str, kind: str) -> object:
    if kind == "STRING":
        return text
    if kind == "BOOLEAN":
        return _BOOLEANS[text.strip().lower()]
    value: object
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
    return params.map_leaves(value, _representable)


def _item(text: str) -> object:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _representable(leaf: object) -> object:
    too_large = type(leaf) is int and abs(leaf) > 2**53
    if too_large or (type(leaf) is float and not math.isfinite(leaf)):
        raise ValueError(leaf)
    return leaf

"""Carries a step's arguments through KFP with their types and text intact.

KFP turns 3 into 3.0 inside a dict, and pastes parameters into JSON without escaping them. So the
constants travel as one base64 JSON template, and each value that KFP must supply travels as a
typed input of its own. The template lists where those inputs belong.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError

_SLOTS = "$inputs"
# What an f-string makes of a parameter, and the run's own placeholders.
REFERENCE = re.compile(
    r"(\{\{channel:task=[^;]*;name=[^;]+;type=[^;]*;\}\}|\{\{\$\.pipeline_(?:job|task)_\w+\}\})"
)
_CHANNEL = re.compile(r"\{\{channel:task=([^;]*);name=([^;]+);type=([^;]*);\}\}")
_TYPES = {
    "NUMBER_INTEGER": "int",
    "NUMBER_DOUBLE": "float",
    "STRING": "str",
    "BOOLEAN": "bool",
    "LIST": "list",
    "STRUCT": "dict",
}


class Template:
    """Made while a pipeline is being defined."""

    def __init__(self, arguments: Mapping[str, Any], reserved: set[str]) -> None:
        self.inputs: dict[str, Any] = {}  # A channel, or a placeholder of the run.
        self.types: dict[str, str] = {}
        self._reserved = reserved
        self._slots: list[dict[str, Any]] = []
        self.body = {
            name: params.plain(self._constant(value, [name]), name)
            for name, value in arguments.items()
            if value is not None
        }
        if self._slots:
            self.body[_SLOTS] = self._slots

    def _constant(self, value: Any, path: list[Any]) -> Any:
        from kfp.dsl.pipeline_channel import PipelineChannel

        if isinstance(value, PipelineChannel):
            self._slots.append({"path": path, "value": self._refer(value, path)})
            return None
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and REFERENCE.search(value):
            parts = [self._refer(p, path) if i % 2 else p for i, p in enumerate(split(value))]
            self._slots.append({"path": path, "text": [part for part in parts if part]})
            return None
        if len(path) > params.MAX_DEPTH + 1:
            return value
        if isinstance(value, list | tuple):
            return [self._constant(item, [*path, i]) for i, item in enumerate(value)]
        if isinstance(value, Mapping):
            if any(REFERENCE.search(str(key)) for key in value):
                raise UsageError(
                    f"A key in {path[0]} is a pipeline parameter.", fix="Use them as values only."
                )
            return {key: self._constant(item, [*path, key]) for key, item in value.items()}
        return value

    def _refer(self, source: Any, path: list[Any]) -> dict[str, Any]:
        from kfp.dsl import for_loop, pipeline_channel
        from kfp.dsl.types import type_utils
        from kfp.pipeline_spec.pipeline_spec_pb2 import ParameterType

        if isinstance(source, pipeline_channel.PipelineArtifactChannel):
            raise UsageError(
                f"{path[0]} holds the artifact {source.name!r}, which a job cannot read.",
                fix="Pass a parameter instead, such as the output checkpoint_uri.",
            )
        reference: dict[str, Any] = {}
        if isinstance(source, for_loop.LoopArgumentVariable):
            # KFP gives every field of a loop item the type of its first, so send the whole item.
            reference["key"], source = source.subvar_name, source.loop_argument
        text = _pattern(source)
        name = next((n for n, known in self.inputs.items() if _pattern(known) == text), None)
        if name is None:
            name = re.sub(r"[^a-z0-9]+", "_", "_".join(map(str, path)).lower()).strip("_")[:48]
            while name in self.inputs or name in self._reserved:
                name += "_in"
            kind = type_utils.get_parameter_type(getattr(source, "channel_type", "String"))
            self.inputs[name] = source
            self.types[name] = _TYPES.get(ParameterType.ParameterTypeEnum.Name(kind), "dict")
        return {"input": name, "type": self.types[name], **reference}


def _pattern(source: Any) -> str:
    """A `dsl.OneOf` refuses `str`."""
    return source if isinstance(source, str) else str(source.pattern)


def split(text: str) -> list[Any]:
    """Return an f-string's pieces. Every other one is a parameter or a placeholder of the run."""
    return [_channel(part) if i % 2 else part for i, part in enumerate(REFERENCE.split(text))]


def constant_or_later(value: Any) -> Any:
    """Return the value with `LATER` for all in it that KFP must supply."""
    from kfp.dsl.pipeline_channel import PipelineChannel

    if isinstance(value, Mapping):
        return {key: constant_or_later(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(constant_or_later, value))
    is_text = isinstance(value, str) and REFERENCE.search(value)
    return LATER if is_text or isinstance(value, PipelineChannel) else value


def has_later(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(has_later, value.values() if isinstance(value, Mapping) else value))
    return value is LATER


def _channel(pattern: str) -> Any:
    """The channel behind what an f-string wrote, or a placeholder as it is."""
    from kfp.dsl import pipeline_channel, pipeline_context, tasks_group

    match = _CHANNEL.fullmatch(pattern)
    if not match:
        return pattern
    task, name, kind = match.groups()
    item, _, key = name.partition("-subvar-")
    for group in pipeline_context.Pipeline.get_default_pipeline().groups:
        loop = group.loop_argument if isinstance(group, tasks_group.ParallelFor) else None
        if loop is not None and (loop.name, loop.task_name or "") == (item, task):
            return getattr(loop, key) if key else loop
    return pipeline_channel.create_pipeline_channel(name, kind, task_name=task or None)


def fill(body: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with each input in its place. An input that KFP left out is None."""
    arguments: dict[str, Any] = json.loads(json.dumps(body))
    for slot in arguments.pop(_SLOTS, []):
        if "value" in slot:
            value = _resolve(slot["value"], inputs)
        else:
            parts = [p if isinstance(p, str) else _resolve(p, inputs) for p in slot["text"]]
            value = LATER if LATER in parts else "".join(map(as_text, parts))
        *parents, last = slot["path"]
        holder: Any = arguments
        for key in parents:
            holder = holder[key]
        holder[last] = value
    return arguments


def _resolve(reference: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
    value = inputs.get(reference["input"])
    if value is None or value is LATER:
        return value
    if "key" in reference:
        # A backend turns the items of an untyped list into text.
        item = json.loads(value) if isinstance(value, str) else value
        if reference["key"] not in item:
            raise UsageError(
                f"A loop item has no {reference['key']!r}.", fix="Give every item the same keys."
            )
        return params.restore_ints(item[reference["key"]])
    if reference["type"] == "float" and type(value) is int:
        return float(value)
    return value if reference["type"] == "float" else params.restore_ints(value)


def as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)

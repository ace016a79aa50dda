"""Reads a step's arguments back from its KFP inputs.

KFP turns 3 into 3.0 inside a dict, and pastes parameters into JSON without escaping them. So the
constants stand in one input as a JSON template, and each value that KFP supplies is a typed input
of its own. `_dsl/template_builder.py` writes the template, with three kinds of marker:

    {"$input": "epochs"}                      an input, perhaps with a "key" or "float": true
    {"$text": ["--lr=", {"$input": "lr"}]}    an f-string
    {"$dict": {"$input": 1}}                  a dict of the user's that looks like a marker
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from kfp_trainjob.components.config import fields
from kfp_trainjob.components.config.step_table import StepDefinition
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.params import Object

INPUT, TEXT, DICT = MARKERS = ("$input", "$text", "$dict")


@dataclass(frozen=True)
class TypedInput:
    """An input of the committed component YAML that stands for one argument."""

    argument: str
    type: type
    default: object  # It means "not given".
    description: str


def typed_inputs(step: StepDefinition) -> dict[str, TypedInput]:
    found = {}
    for name, rule in fields.rules(step.arguments_type).items():
        if rule.yaml_type:
            # kfp.local fails on an optional integer without a value. 0.0 and False are values.
            unset = None if rule.yaml_type in (float, bool) else rule.yaml_type()
            default = rule.default if isinstance(rule.default, rule.yaml_type) else unset
            typed = TypedInput(name, rule.yaml_type, default, rule.description)
            found[rule.yaml_name or name] = typed
    return found


def read_arguments(step: StepDefinition, inputs: Mapping[str, object]) -> Object:
    """Return the unchecked arguments: those of the template, and the typed inputs that are set."""
    template = params.decode(str(inputs.get("arguments") or "{}"), "arguments")
    filler = _Filler(inputs)
    arguments = {name: filler.fill(value) for name, value in template.items()}
    for name, typed in typed_inputs(step).items():
        value = inputs.get(name)
        if name in filler.used or value is None or value == typed.default:
            continue
        if arguments.get(typed.argument) is not None:
            raise UsageError(
                f"{step.name} has {typed.argument} both in arguments and in the input {name}.",
                fix="Keep one of them.",
            )
        arguments[typed.argument] = value if typed.type is float else params.restore_ints(value)
    return arguments


def read_site(inputs: Mapping[str, object]) -> str:
    """Return the site that is compiled into a step as JSON, or an empty string for none."""
    site, storage = (inputs.get(name) for name in ("site", "storage"))
    text = site if isinstance(site, str) else ""
    if isinstance(storage, str) and storage:
        return json.dumps(params.decode(text or "{}", "site") | {"storage": storage})
    return text


def fill(template: Mapping[str, object], inputs: Mapping[str, object]) -> Object:
    """Return the arguments with each input in its place. An input that KFP left out is None."""
    return {name: _Filler(inputs).fill(value) for name, value in template.items()}


class _Filler:
    def __init__(self, inputs: Mapping[str, object]) -> None:
        self._inputs = inputs
        self.used: set[str] = set()

    def fill(self, value: object) -> object:
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        if not isinstance(value, dict):
            return value
        if INPUT in value:
            return self._resolve(value)
        if TEXT in value:
            parts = [self.fill(part) for part in value[TEXT]]
            return LATER if LATER in parts else "".join(map(as_text, parts))
        return {key: self.fill(item) for key, item in value.get(DICT, value).items()}

    def _resolve(self, marker: Object) -> object:
        self.used.add(marker[INPUT])
        value = self._inputs.get(marker[INPUT])
        if value is None or value is LATER:
            return value
        if "key" in marker:
            # A backend turns the items of an untyped list into strings.
            item = json.loads(value) if isinstance(value, str) else value
            if not isinstance(item, dict) or marker["key"] not in item:
                fix = "Give every item the same keys."
                raise UsageError(f"A loop item has no {marker['key']!r}.", fix=fix)
            return params.restore_ints(item[marker["key"]])
        if marker.get("float"):
            return float(value) if type(value) is int else value
        return params.restore_ints(value)


def has_later(value: object) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(has_later, value.values() if isinstance(value, Mapping) else value))
    return value is LATER


def as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)

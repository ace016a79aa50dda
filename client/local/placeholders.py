"""Fills in KFP's `{{$.name}}` placeholders, and maps the workspace's path onto this computer."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from kfp import dsl

from kfp_trainjob.components._dsl.task_graph import Component, Values
from kfp_trainjob.contract import params

OUTPUT_FILE = "executor_output.json"
_PLACEHOLDER = re.compile(r"\{\{\$\.([^{}]+)\}\}|(?<![\w.-])(?<!:/)/kfp-workspace(?![\w.-])")


def of_task(component: Component, inputs: Values, folder: Path) -> dict[str, object]:
    """Return the values of the placeholders that refer to one task's inputs and outputs."""
    known: dict[str, object] = {"outputs.output_file": str(folder / OUTPUT_FILE)}
    for name, value in inputs.items():
        if isinstance(value, dsl.Artifact):
            fields = {"uri": value.uri, "path": value.path, "metadata": value.metadata}
            known |= {f"inputs.artifacts['{name}'].{key}": each for key, each in fields.items()}
        else:
            known[f"inputs.parameters['{name}']"] = value
    for name in component.outputs:
        for form in ("parameters['%s'].output_file", "artifacts['%s'].uri", "artifacts['%s'].path"):
            known[f"outputs.{form % name}"] = str(folder / name)
    return known


def fill(value: object, known: Mapping[str, object]) -> object:
    """Replace each placeholder once. An unknown one stays as it is, as it does on a server."""
    if isinstance(value, dict):
        return {fill(key, known): fill(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item, known) for item in value]
    if not isinstance(value, str):
        return value
    return _PLACEHOLDER.sub(lambda m: as_text(known.get(m[1] or "workspace_path", m[0])), value)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(params.restore_ints(value))

"""Writes a step's inputs and reads its outputs, in the formats of KFP's executor."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from kfp import dsl

from kfp_trainjob.client.local.placeholders import OUTPUT_FILE
from kfp_trainjob.components._dsl.task_graph import Component, Port, Values
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error, UsageError

_CLASSES = {each.schema_title: each for each in (dsl.Dataset, dsl.Model, dsl.HTML, dsl.Markdown)}
_CLASSES |= {each.schema_title: each for each in (dsl.Metrics, dsl.ClassificationMetrics)}


@dataclass(frozen=True)
class Step:
    """One attempt to run a container task."""

    name: str  # Its folder's path within the run, such as "for-loop-2-iteration-0/train".
    folder: Path
    component: Component
    inputs: Values
    in_loop: bool
    attempt: int | None = None  # Counted from 0, for a task with `set_retry`.


def typed(value: object, port: Port | None) -> object:
    """Return a parameter as a server passes it: 3.0 becomes 3, unless it is declared a float."""
    if port and port.type == "NUMBER_DOUBLE" and isinstance(value, int | float):
        return float(value)
    return params.restore_ints(value)


def executor_input(step: Step) -> str:
    parameters, artifacts = {}, {}
    for name, value in step.inputs.items():
        port = step.component.inputs.get(name)
        if value is not None and port and port.is_artifact:
            listed = value if isinstance(value, list) else [value]
            artifacts[name] = {"artifacts": list(map(_as_json, listed))}
        elif value is not None:
            parameters[name] = typed(value, port)
    files, made = {}, {}
    for name, port in step.component.outputs.items():
        path = str(step.folder / name)
        if port.is_artifact:
            made[name] = {"artifacts": [_as_json(_artifact(port, name, path, {}))]}
        else:
            files[name] = {"outputFile": path}
    inputs = {"parameterValues": parameters, "artifacts": artifacts}
    outputs = {"parameters": files, "artifacts": made, "outputFile": str(step.folder / OUTPUT_FILE)}
    return json.dumps({"inputs": inputs, "outputs": outputs})


def clear_outputs(step: Step) -> None:
    """Remove the parameters that an earlier attempt wrote, so that none passes for a new one."""
    names = [name for name, port in step.component.outputs.items() if not port.is_artifact]
    for name in (OUTPUT_FILE, *names):
        (step.folder / name).unlink(missing_ok=True)


def read_outputs(step: Step) -> Values:
    """Return every output that the step declares. A parameter that it did not write is None."""
    outputs: dict[str, object] = {}
    result = step.folder / OUTPUT_FILE
    try:
        written = json.loads(result.read_bytes()) if result.exists() else {}
        for name, port in step.component.outputs.items():
            path = step.folder / name
            if port.is_artifact:
                (fields,) = written.get("artifacts", {}).get(name, {"artifacts": [{}]})["artifacts"]
                uri, metadata = fields.get("uri", str(path)), fields.get("metadata", {})
                if own_path := fields.get("custom_path"):
                    uri = _copy(Path(own_path), path)
                outputs[name] = _artifact(port, fields.get("name", name), uri, metadata)
            elif path.exists():  # It is a `dsl.OutputPath`.
                text = path.read_text(encoding="utf-8")
                text = text.lower() if port.type == "BOOLEAN" else text
                outputs[name] = text if port.type == "STRING" else typed(json.loads(text), port)
            else:
                outputs[name] = typed(written.get("parameterValues", {}).get(name), port)
    except (OSError, ValueError) as error:
        raise Error(
            f"An output of step {step.name} cannot be read: {error}.",
            fix="Write each dsl.OutputPath that is not a string as JSON.",
        ) from error
    return outputs


def import_artifact(component: Component, uri: str, metadata: object, to: Path | None) -> Values:
    """Do the work of a `dsl.importer`. A file on this computer is copied into `to`, if given."""
    if to and "://" not in (path := uri.removeprefix("file://")):
        if not Path(path).exists():
            raise UsageError(f"There is no {path} to import.", fix="Correct the importer's URI.")
        uri = _copy(Path(path), to / Path(path).name)
    return {name: _artifact(port, name, uri, metadata) for name, port in component.outputs.items()}


def _artifact(port: Port, name: str, uri: str, metadata: object) -> dsl.Artifact:
    artifact = _CLASSES.get(port.type, dsl.Artifact)(name, uri, params.restore_ints(metadata))
    artifact.schema_title = port.type
    return artifact


def _as_json(artifact: dsl.Artifact) -> Values:
    kind = {"schemaTitle": artifact.schema_title, "schemaVersion": artifact.schema_version}
    return {"name": artifact.name, "type": kind, "uri": artifact.uri, "metadata": artifact.metadata}


def _copy(source: Path, target: Path) -> str:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.resolve() != target.resolve():
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, target)
    return str(target)

"""What a compiled pipeline lacks to run on a KFP server, though it runs on this computer."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from kfp_trainjob.components import _plan, _task
from kfp_trainjob.contract import params, uris
from kfp_trainjob.launcher.objects import dig

# Argo keeps several copies of each trial's inputs in 1 MiB, and gzip finds only the near ones.
_TRIAL_BYTES = 20 * 1024
_VOLUMES = {"pvcMount": "pvcName", "secretAsVolume": "secretName"}
_VOLUMES["configMapAsVolume"] = "configMapName"


def find(pipeline: Any) -> list[str]:
    spec = pipeline.pipeline_spec
    return sorted({*_in_inputs(spec), *_in_steps(spec), *_in_volumes(pipeline.platform_spec)})


def _in_inputs(spec: Any) -> Iterator[str]:
    inputs = spec.root.input_definitions
    for name in (name for name, each in inputs.artifacts.items() if not each.is_optional):
        yield f"Nobody can fill in the artifact {name} in the UI. Make it a URI in text."
    in_groups = {
        source.component_input_parameter
        for task in spec.root.dag.tasks.values()
        if task.trigger_policy.condition or task.HasField("parameter_iterator")
        for source in task.inputs.parameters.values()
    }
    for name, each in inputs.parameters.items():
        if each.is_optional and not each.HasField("default_value") and name in in_groups:
            yield (
                f"A KFP server fails a condition, a loop, retrain or sweep that gets {name} as "
                'None. Give it a default such as "" or 0.'
            )


def _in_steps(spec: Any) -> Iterator[str]:
    declared = spec.root.input_definitions.parameters
    empty = [name for name, each in declared.items() if not each.default_value.string_value]
    empty = [name for name in empty if declared[name].is_optional]
    for step in _plan.steps(spec, {}):
        site = step.compiled_site()
        if not site.storage or uris.parse(site.storage).scheme == "folder":
            yield "A KFP server needs pvc:// or s3:// storage. Set storage in a --site file."
        own = {site.images.get(_task.image_role(step.kind))}
        own |= {site.images.get("runtime")} if step.kind == "promote" else set()
        if not site.requirement and step.image not in own:
            yield (
                "A step's image may lack kfp-trainjob, and then fails on a KFP server. "
                "Set [images] or requirement in a --site file."
            )
        for name in (name for name in empty if f"'pipelinechannel--{name}'" in step.image):
            yield f"The {step.kind} step has no image while {name} is empty. Give it a default."
        if step.kind != "train":
            continue
        arguments = step.arguments() or {}
        mounts = arguments["mounts"] if isinstance(arguments.get("mounts"), dict) else {}
        for path in _own_paths(arguments, [*site.mounts, *mounts]):
            yield f"{path} is on this computer, and no pod has it. Use mounts, or s3://."
        size = sum(len(value) for value in step.inputs.values() if isinstance(value, str))
        if "trial" in arguments and size > _TRIAL_BYTES:
            yield (
                f"Each trial carries {size // 1024} KiB, and with over {_TRIAL_BYTES // 1024} a "
                "few trials can pass Argo's limit for a run. Put the code in image= or packages=."
            )


def _own_paths(arguments: Mapping[str, Any], mounted: list[str]) -> list[Path]:
    """Only the user's: an image has its own /opt or /usr."""
    words: list[Any] = []
    params.map_leaves([arguments.get(name) for name in ("args", "params", "env")], words.append)
    paths = (Path(word.rpartition("=")[2]) for word in words if isinstance(word, str))
    homes = {Path.cwd(), Path(os.path.expanduser("~"))} - {Path("/")}
    return [
        path
        for path in paths
        if any(map(path.is_relative_to, homes))
        and not any(map(path.is_relative_to, mounted))
        and os.path.exists(path)
    ]


def _in_volumes(platform: Any) -> Iterator[str]:
    """KFP gives a step's volume the name of its claim, Secret or ConfigMap."""
    for each in platform.platforms.values():
        for settings in map(json_format.MessageToDict, each.deployment_spec.executors.values()):
            kinds: dict[str, str] = {}
            for kind, field in _VOLUMES.items():
                sources = (
                    dig(e, f"{field}Parameter", "runtimeValue") for e in settings.get(kind, [])
                )
                for name in filter(None, (source.get("constant") for source in sources)):
                    if not re.fullmatch(r"[-a-z0-9]{1,63}", name):
                        yield f"KFP cannot mount {name}: it has a dot, or over 63 characters."
                    if kinds.setdefault(name, kind) != kind:
                        yield f"KFP cannot mount two things that are both named {name}."

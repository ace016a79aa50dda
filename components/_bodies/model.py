"""Hands a step's work on a model to a process that has the model's packages."""

from collections.abc import Mapping
from typing import Any

from kfp_trainjob.components import _pointers, _preflight
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.components._context import Context
from kfp_trainjob.contract.catalog import LOSSY_FORMATS, modules_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer import families, packages, scratch, tasks, tracking


def source(step: Step, name: str) -> Committed:
    """The input artifact or the URI of that name. An alias is followed once, as it may move."""
    if step.inputs.get(name) is not None:
        return Committed.open(_pointers.read(step.inputs[name]))
    if name not in step.arguments:
        raise UsageError(f"The step was given no {name}.", fix="Pass a step's output, or a URI.")
    return Committed.open(step.arguments[name])


def work(task: str, options: Mapping[str, Any], code: str, context: Context) -> dict[str, Any]:
    stored = Committed.open(options["checkpoint"])
    others = [options["rival"]["uri"]] if "rival" in options else []
    others += [options["export"]] if "export" in options else []
    scratch.adopt_user()
    modules = _preflight.modules_for(task, dict(options), families.of(stored, options))
    wanted = options.get("packages", stored.manifest.details["provenance"]["packages"])
    for details in (each.manifest.details for each in [stored, *map(Committed.open, others)]):
        modules += modules_of(
            details["model"].get("recipe", ""), details["model"].get("params", {})
        )
        modules += ["onnxruntime"] if LOSSY_FORMATS & details.get("formats", {}).keys() else []
    packages.provide(
        list(dict.fromkeys(modules)),
        wanted,
        purpose=f"The {task} step",
        in_pod=context.in_pod,
        index=context.site.pip_index,
    )
    return tasks.run(task, options, code)


def track(context: Context, checkpoint_uri: str, **facts: Any) -> None:
    index = context.site.pip_index
    tracking.note(context.tracking, checkpoint_uri, in_pod=context.in_pod, index=index, **facts)

"""Hands a step's work on a model to a process that has the model's packages."""

from collections.abc import Mapping
from typing import Any

from kfp_trainjob.components import _pointers, _preflight
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.components._context import Context
from kfp_trainjob.contract.catalog import modules_of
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
    trained_with = stored.manifest.details["provenance"]["packages"]
    scratch.adopt_user()
    record = stored.manifest.details["model"]
    modules = _preflight.modules_for(task, dict(options), families.of(stored, options))
    packages.provide(
        [*modules, *modules_of(record.get("recipe", ""), record.get("params", {}))],
        options.get("packages", trained_with),
        purpose=f"The {task} step",
        in_pod=context.in_pod,
        index=context.site.pip_index,
    )
    return tasks.run(task, options, code)


def track(context: Context, checkpoint_uri: str, **facts: Any) -> None:
    index = context.site.pip_index
    tracking.note(context.tracking, checkpoint_uri, in_pod=context.in_pod, index=index, **facts)

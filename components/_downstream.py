"""What `evaluate` and `export` share: both rebuild a model from a checkpoint."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kfp import dsl

from kfp_trainjob.components import _code, _definitions, _task
from kfp_trainjob.components.site import _choose
from kfp_trainjob.contract.errors import UsageError

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask


def create(
    body: Callable[..., Any], arguments: dict[str, Any], needs: Mapping[str, str]
) -> "PipelineTask":
    """`needs` has the arguments that only a recipe can do without, each with its fix."""
    checkpoint, code, image, resources, site = (
        arguments.pop(name) for name in ("checkpoint", "code", "image", "resources", "site")
    )
    artifacts = take_source(arguments, "checkpoint", "train", checkpoint)

    if callable(arguments["model"]):
        arguments["model_in_step_code"] = True
    files = {} if code is None else _code.from_path(_code.locate(code))
    files |= _definitions.collect(arguments, ["model", "data", "metrics"])
    if code is not None and isinstance(arguments["model"], str):
        arguments["model_in_step_code"] = True

    upstream = _task.made_by(checkpoint)
    if upstream:
        _check_against(upstream, body.__name__.removesuffix("_step"), arguments, needs)
    for name in ("model", "data", "metrics"):
        _code.check_defined((upstream.files if upstream else {}) | files, arguments.get(name), name)
    site = upstream.site if upstream and site is None else _choose(site)
    if image is None and upstream:
        image = upstream.arguments.get("image")
    trained_with = upstream.arguments if upstream else {}
    made = _task.Made(
        arguments, files, site, image, {} if resources is None else resources, trained_with
    )
    return _task.create(body, made, artifacts)


def take_source(arguments: dict[str, Any], name: str, step: str, source: Any) -> dict[str, Any]:
    """Returns it as the task's artifact, or puts it among the arguments if it is a URI."""
    if source is None or isinstance(source, dsl.PipelineTask):
        what = "None" if source is None else "a task"
        raise UsageError(f"{name} is {what}.", fix=f'Pass {step}(...).outputs["{name}"].')
    if isinstance(source, dsl.pipeline_channel.PipelineArtifactChannel):
        return {name: source}
    arguments[name] = source
    return {}


def _check_against(
    upstream: _task.Made, step: str, arguments: Mapping[str, Any], needs: Mapping[str, str]
) -> None:
    """Says now what the step would otherwise find out after the training."""
    if upstream.arguments.get("recipe") is not None or "formats" in upstream.arguments:
        return
    if arguments["model"] is None and upstream.arguments.get("model") is None:
        raise UsageError(
            f"{step} cannot know which model the job's files belong to.",
            fix='Name its class in train or here, such as model="train:Net".',
        )
    for name, fix in needs.items():
        if arguments[name] is None:
            raise UsageError(f"{step} needs {name}= for a model that no recipe trained.", fix=fix)

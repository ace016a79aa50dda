"""The `promote` step."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from kfp import dsl

from kfp_trainjob.components._dsl import model_task, task
from kfp_trainjob.components.config.site import Site, choose_site, image_for
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.export_formats import EXPORT_FORMATS, LOSSY_FORMATS
from kfp_trainjob.contract.secrets import secret_guard

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

__all__ = ["promote"]


def promote_step(
    *,
    arguments: str,
    report: dsl.Output[dsl.HTML],
    model: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045
    evaluation: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("promoted", bool), ("reason", str), ("alias_uri", str)]):  # type: ignore[valid-type]
    """Moves an alias to an export whose score is good enough.

    Args:
        arguments: The arguments of promote(), as JSON or base64 JSON.
        model: The model output of export.
        evaluation: The evaluation output of evaluate, to score the current model in the same way.
        site: The site's settings, as JSON or base64 JSON.
        run_id: The run's id, which keeps a cache from skipping the step.
    """
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("promote", inputs, contract=2)


def promote(
    *,
    model: Any,
    scores: Any,
    alias: str = "production",
    metric: str | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    beat_current: bool = True,
    higher_is_better: bool | None = None,
    scored_on: str | None = None,
    fail_if_refused: bool = False,
    site: Site | str | os.PathLike[str] | None = None,
) -> "PipelineTask":
    """Adds a step that moves an alias to an export, if its score is good enough.

    The move is atomic against other runs. A score that is not a finite number never passes.

    Args:
        model: The `model` output of `export`, or an export's URI.
        scores: The `scores` output of `evaluate`, or any dict of numbers.
        alias: The name to move. Other steps read it as `alias://NAME`.
        metric: The score that decides. By default the main one of `evaluate`.
        at_least: The lowest score that passes.
        at_most: The highest score that passes.
        beat_current: It must also beat the model that has the alias, on the same examples.
        higher_is_better: By default as the words of the metric's name say, or a lone threshold.
        scored_on: For scores that are not from `evaluate`: a name for the data that they were
            measured on. Only scores with the same name are compared.
        fail_if_refused: A refusal fails the step.
        site: By default that of `export`.

    Returns:
        A task with the outputs `promoted`, `reason`, `alias_uri` and `report`.
    """
    arguments = dict(locals())
    secret_guard.check(arguments)
    del arguments["model"], arguments["site"]
    artifacts = model_task.take_source(arguments, "model", "export", model)
    if isinstance(scores, dsl.PipelineTask):
        raise UsageError("scores is a task.", fix='Pass evaluate(...).outputs["scores"].')
    evaluated, exported = None, model_task.export_behind(model)
    if found := model_task.evaluation_behind(scores):
        evaluated, arguments["scores"], artifacts["evaluation"] = found
        if metric is None:  # So that its direction is checked before the training.
            arguments["metric"] = evaluated.arguments.get("score")
    upstream = exported or evaluated
    made = task.Producer(
        arguments, {}, upstream.site if upstream and site is None else choose_site(site)
    )
    if evaluated and (beat_current is not False or _may_be_lossy(exported)):
        # It may have to score a model, so it gets the pod of `evaluate`.
        image = image_for(made.site, "runtime") if evaluated.image is None else evaluated.image
        made = replace(evaluated, arguments=arguments, files={}, site=made.site, image=image)
    return task.create(promote_step, made, artifacts)


def _may_be_lossy(exported: task.Producer | None) -> bool:
    formats = (exported.arguments.get("formats") or []) if exported else None
    exact = EXPORT_FORMATS.keys() - LOSSY_FORMATS
    is_known = isinstance(formats, list | tuple) and all(type(name) is str for name in formats)
    return not (is_known and exact.issuperset(formats or ()))

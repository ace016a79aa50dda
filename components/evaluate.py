"""The `evaluate` step."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from kfp import dsl

from kfp_trainjob.components._dsl import model_task
from kfp_trainjob.components.config.site import Site

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

__all__ = ["evaluate"]


def evaluate_step(
    *,
    metrics: dsl.Output[dsl.Metrics],
    confusion_matrix: dsl.Output[dsl.ClassificationMetrics],
    evaluation: dsl.Output[dsl.Artifact],
    report: dsl.Output[dsl.HTML],
    checkpoint: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045
    arguments: str = "{}",
    code: str = "",
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("scores", dict), ("score", float)]):  # type: ignore[valid-type]
    """Rebuilds a model from its checkpoint and scores it on held-out data.

    Args:
        checkpoint: The checkpoint output of train.
        arguments: The arguments of evaluate(), as JSON or base64 JSON.
        code: The step's own code, as a base64 tar.gz.
        site: The site's settings, as JSON or base64 JSON.
        run_id: The run's id, which keeps a cache from skipping the step.
    """
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("evaluate", inputs, contract=2)


def evaluate(
    *,
    checkpoint: Any,
    data: str | Callable[..., Any] | None = None,
    data_args: Mapping[str, Any] | None = None,
    metrics: str | Callable[..., Any] | None = None,
    score: str | None = None,
    task: str | None = None,
    output: int | str | None = None,
    probabilities: bool | None = None,
    batch_size: int | None = None,
    model: str | Callable[..., Any] | None = None,
    model_args: Mapping[str, Any] | None = None,
    load: str | Callable[..., Any] | None = None,
    weights: str | None = None,
    classes: Sequence[str] | None = None,
    code: str | os.PathLike[str] | None = None,
    packages: Sequence[str] | None = None,
    image: str | None = None,
    env: Mapping[str, Any] | None = None,
    resources: Mapping[str, Any] | None = None,
    site: Site | str | os.PathLike[str] | None = None,
) -> "PipelineTask":
    """Adds a step that rebuilds the model from a checkpoint and scores it.

    A poor score does not fail the step. A function is given as itself or as `"module:name"`.

    Args:
        checkpoint: The `checkpoint` output of `train`, or a checkpoint's URI.
        data: Returns a Dataset, a DataLoader or a pair of tensors. By default the recipe's.
        data_args: Keyword arguments of `data`.
        metrics: `metrics(outputs, targets)` over all the data: a number or a dict of numbers.
        score: Which score is the main one. By default accuracy, else the first of `metrics`.
        task: `multiclass`, `binary`, `multilabel`, `regression` or `custom`. By default it is read
            from the outputs and the targets.
        output: The index or key of the output to score, of a model that has several.
        probabilities: Whether the outputs are probabilities and not logits, where that is unclear.
        batch_size: Examples in one forward pass; 256 by default.
        model: The model's class, if `train` was not told.
        model_args: Keyword arguments to build it with.
        load: For any other framework: `load(folder)` returns a function from a batch to outputs.
        weights: `"file"` or `"file:key"`, where several saved states could be the model.
        classes: The name of each class. By default the recipe's, the data's or the job's.
        code: A script or folder with functions that the checkpoint's own code lacks.
        packages: pip requirements. By default those that the checkpoint was trained with.
        image: The step's image. By default that of `train`, else the site's runtime image.
        env: Environment variables, on top of those of `train`.
        resources: `cpu`, `memory` and `gpu` for the step.
        site: By default that of `train`.

    Returns:
        A task with the outputs `scores`, `score`, `metrics`, `confusion_matrix` and `report`.
    """
    arguments = dict(locals())
    needs = {"data": 'Pass a function that returns the test data, such as data="train:test_data".'}
    return model_task.create(evaluate_step, arguments, needs)

"""The `evaluate` step."""

# mypy: disable-error-code="empty-body"

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from kfp_trainjob.components._dsl import model_task
from kfp_trainjob.components._dsl.step_function import step_function
from kfp_trainjob.components.config.arguments.model import EvaluateArguments
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.contract.params import Object

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask
    from kfp.dsl.pipeline_channel import PipelineChannel

__all__ = ["evaluate"]


def _add(arguments: Object) -> "PipelineTask":
    needs = {"data": 'Pass a function that returns the test data, such as data="train:test_data".'}
    return model_task.create("evaluate", arguments, needs)


@step_function(EvaluateArguments, add=_add)
def evaluate(
    *,
    checkpoint: "PipelineChannel | str",
    data: str | Callable[..., object] | None = None,
    data_args: Mapping[str, object] | None = None,
    metrics: str | Callable[..., object] | None = None,
    score: str | None = None,
    task: str | None = None,
    output: int | str | None = None,
    probabilities: bool | None = None,
    batch_size: int | None = None,
    model: str | Callable[..., object] | None = None,
    model_args: Mapping[str, object] | None = None,
    load: str | Callable[..., object] | None = None,
    weights: str | None = None,
    classes: Sequence[str] | None = None,
    code: str | os.PathLike[str] | None = None,
    packages: Sequence[str] | None = None,
    image: str | None = None,
    env: Mapping[str, object] | None = None,
    resources: Mapping[str, object] | None = None,
    site: Site | str | os.PathLike[str] | None = None,
) -> "PipelineTask":
    """Adds a step that rebuilds the model from a checkpoint and scores it.

    A poor score does not fail the step. A function is given as itself or as `"module:name"`.

    Returns:
        A task with the outputs `scores`, `score`, `metrics`, `confusion_matrix` and `report`.
    """

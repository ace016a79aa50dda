"""The `export` step."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from kfp import dsl

from kfp_trainjob.components._dsl import model_task
from kfp_trainjob.components.config.site import Site

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

__all__ = ["export"]


def export_step(
    *,
    model: dsl.Output[dsl.Model],
    report: dsl.Output[dsl.HTML],
    checkpoint: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045
    arguments: str = "{}",
    code: str = "",
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("model_uri", str)]):  # type: ignore[valid-type]
    """Exports a checkpoint's model, reloads the export and compares it with the original.

    Args:
        checkpoint: The checkpoint output of train.
        arguments: The arguments of export(), as JSON or base64 JSON.
        code: The step's own code, as a base64 tar.gz.
        site: The site's settings, as JSON or base64 JSON.
        run_id: The run's id, which keeps a cache from skipping the step.
    """
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("export", inputs, contract=2)


def export(
    *,
    checkpoint: Any,
    formats: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    input_dtype: str | None = None,
    data: str | Callable[..., Any] | None = None,
    data_args: Mapping[str, Any] | None = None,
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
    """Adds a step that writes the model as `model.<format>` files in one folder.

    Each format is reloaded from storage and compared with the original at two batch sizes.
    A mismatch fails the step. The arguments from `model` on are those of `evaluate`.

    Args:
        checkpoint: The `checkpoint` output of `train`, or a checkpoint's URI.
        formats: For torch, any of `onnx` (the default), `onnx-int8`, `pt2` and `safetensors`.
            For Keras, `savedmodel` (the default), `keras` and `onnx`. For the text recipe,
            `transformers` and a classifier's `onnx`, both by default.
            With `load`, `native`.
        input_shape: One example's shape, without the batch. A recipe's is known.
        input_dtype: The input's type; `float32` by default.
        data: For `onnx-int8`, as in `evaluate`. By default the recipe's.
        data_args: Keyword arguments of `data`.

    Returns:
        A task with the outputs `model`, `model_uri` and `report`.
    """
    arguments = dict(locals())
    needs = {"input_shape": "Pass one example's shape, such as input_shape=[3, 224, 224]."}
    return model_task.create(export_step, arguments, needs)

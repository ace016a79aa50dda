"""The export formats: how each is written, and how it is read back without the original."""

import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kfp_trainjob.trainer import models, weights
from kfp_trainjob.trainer.models import Rebuilt

INPUT = "input"
Predict = Callable[[Tensor], list[Tensor]]


@dataclass(frozen=True)
class Format:
    write: Callable[[Rebuilt, Tensor, Path], None]
    read: Callable[[Mapping[str, Path], Rebuilt], Predict]
    tolerance: float  # As a share of the largest output.


def predictor(model: Callable[[Tensor], Any]) -> Predict:
    return lambda batch: [leaf for leaf in tree_leaves(model(batch)) if isinstance(leaf, Tensor)]


def output_names(outputs: int) -> list[str]:
    return ["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)]


def _write_onnx(found: Rebuilt, example: Tensor, folder: Path) -> None:
    # The exporter reports on its own internals, such as operators of packages that are absent.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.onnx.export(
            found.model,
            (example,),
            folder / "model.onnx",
            input_names=[INPUT],
            output_names=output_names(len(predictor(found.model)(example))),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )


def _read_onnx(files: Mapping[str, Path], _: Rebuilt) -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(files["model.onnx"], providers=["CPUExecutionProvider"])
    return lambda batch: list(map(torch.from_numpy, session.run(None, {INPUT: batch.numpy()})))


def _write_pt2(found: Rebuilt, example: Tensor, folder: Path) -> None:
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(found.model, (example,), dynamic_shapes=dynamic)
    torch.export.save(program, folder / "model.pt2")


def _read_pt2(files: Mapping[str, Path], _: Rebuilt) -> Predict:
    return predictor(torch.export.load(files["model.pt2"]).module())


def _write_safetensors(found: Rebuilt, _: Tensor, folder: Path) -> None:
    weights.save(found.model, folder)


def _read_safetensors(files: Mapping[str, Path], found: Rebuilt) -> Predict:
    model, _ = models.construct(found.record)
    shards = [load_file(path) for name, path in files.items() if name.endswith(".safetensors")]
    model.load_state_dict({key: value for shard in shards for key, value in shard.items()})
    return predictor(model.eval())


FORMATS = {
    "onnx": Format(_write_onnx, _read_onnx, tolerance=1e-3),
    "pt2": Format(_write_pt2, _read_pt2, tolerance=1e-5),
    "safetensors": Format(_write_safetensors, _read_safetensors, tolerance=1e-6),
}

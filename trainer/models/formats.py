"""What an export format must provide, and what the ONNX formats of all frameworks share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.trainer.data.arrays import Array

INPUT = "input"
Predict = Callable[[Array], list[Array]]  # From a batch to all of the model's outputs.


@dataclass(frozen=True)
class Format:
    write: Callable[[Array, Path], None]  # Of an example batch, and a folder.
    read: Callable[[Path], Predict]  # From a folder, without the original.
    tolerance: float  # As a share of the largest output.
    # For one that is not meant to be exact: what it costs on real data. Raises if that is too much.
    assess: Callable[[Predict], dict[str, Any]] | None = None


def output_names(outputs: int) -> list[str]:
    return ["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)]


def read_onnx(folder: Path, name: str = "model.onnx") -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / name, providers=["CPUExecutionProvider"])
    return lambda batch: list(session.run(None, {session.get_inputs()[0].name: batch}))

"""What an export format must provide, and what the ONNX formats of all frameworks share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kfp_trainjob.contract.util.typed_json import JsonObject
from kfp_trainjob.trainer.data.arrays import Array

INPUT = "input"
Predict = Callable[[Array], list[Array]]  # It takes a batch and returns all of the outputs.


@dataclass(frozen=True, kw_only=True)
class TensorSpec(JsonObject):
    """A batch's type and shape, as a manifest stores them. A free dimension has a name."""

    dtype: str
    shape: list[int | str]


@dataclass(frozen=True)
class Format:
    write: Callable[[Array, Path], None]  # It takes an example batch and the folder to write to.
    read: Callable[[Path], Predict]  # It loads that folder, without the original model.
    tolerance: float  # The allowed difference, as a share of the largest output.
    # A lossy format measures its error on real data here, and raises if the error is too large.
    assess: Callable[[Predict], dict[str, object]] | None = None


def output_names(outputs: int) -> list[str]:
    return ["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)]


def read_onnx(folder: Path, name: str = "model.onnx") -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / name, providers=["CPUExecutionProvider"])
    return lambda batch: list(session.run(None, {session.get_inputs()[0].name: batch}))

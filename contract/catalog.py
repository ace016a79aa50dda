"""The built-in recipes and export formats, listed where they can be checked without torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parameter:
    default: Any
    minimum: float | None = None


@dataclass(frozen=True)
class BuiltinRecipe:
    factory: str
    check_data: str  # A function of `data_dir` that needs no torch.
    parameters: Mapping[str, Parameter]

    def with_defaults(self, params: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in params.items() if value is not None}
        return {name: spec.default for name, spec in self.parameters.items()} | given


RECIPES = {
    "fashion-mnist": BuiltinRecipe(
        factory="kfp_trainjob.trainer.recipes.fashion_mnist:recipe",
        check_data="kfp_trainjob.trainer.recipes.fashion_mnist_data:check",
        parameters={
            "epochs": Parameter(3, minimum=1),
            "batch_size": Parameter(100, minimum=1),
            "learning_rate": Parameter(0.1, minimum=0),
            "seed": Parameter(0, minimum=0),
            "data_dir": Parameter(""),
        },
    ),
}

# Official images, which get the site's `requirement`. Never a name that is free to take.
STOCK_IMAGES = {
    "launcher": "python:3.11-slim",
    "runtime": "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime",
}

# Each format, with the packages that writing and reloading it needs beside its framework.
EXPORT_FORMATS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "pt2": (),
    "safetensors": (),
    "keras": (),
    "savedmodel": (),
    "native": (),
}
INPUT_DTYPES = ("float32", "float64", "float16", "int64", "int32", "uint8")


def is_higher_better(score: str) -> bool:
    """By its name."""
    return not re.search(r"(?i)loss|err|perplexity|(^|_)r?m[as]e$", score)


# Each kind of job, with the framework that it starts. A TrainJob's is that of its runtime.
KINDS = {
    "TrainJob": "",
    "PyTorchJob": "torch",
    "TFJob": "tensorflow",
    "MPIJob": "mpi",
    "RayJob": "ray",
}
RUNTIME_FRAMEWORKS = ("torch", "mpi", "jax", "xgboost")


def framework_of(kind: str, runtime: str) -> str:
    """By the names that Trainer's own runtimes have, since a laptop has no runtime to look at."""
    words = {"mpi": "mpi", "deepspeed": "mpi", "mlx": "mpi", "jax": "jax", "xgboost": "xgboost"}
    named = (words[word] for word in re.split(r"[-.]", runtime) if word in words)
    return KINDS.get(kind) or next(named, "torch")

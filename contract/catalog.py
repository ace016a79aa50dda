"""The built-in recipes and export formats, listed where they can be checked without torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True)
class Parameter:
    default: Any
    minimum: float | None = None
    maximum: int = 2**53  # Of an integer.
    among: tuple[str, ...] = ()
    is_required: bool = False
    # It is recorded only when it is set, so that a job from before it existed is the same job.
    is_optional: bool = False


@dataclass(frozen=True)
class BuiltinRecipe:
    factory: str
    parameters: Mapping[str, Parameter]
    # The recipe that runs in its place, unless one of the parameters in `fallback_unless` is set.
    fallback: str = ""
    fallback_unless: tuple[str, ...] = ()

    def with_defaults(self, params: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in params.items() if value is not None}
        full = {name: spec.default for name, spec in self.parameters.items()} | given
        unset = [n for n, s in self.parameters.items() if s.is_optional and full[n] == s.default]
        return {name: value for name, value in full.items() if name not in unset}


RECIPES = {
    "fashion-mnist": BuiltinRecipe(
        factory="kfp_trainjob.trainer.recipes.fashion_mnist:recipe",
        parameters={
            "epochs": Parameter(3, minimum=1),
            "batch_size": Parameter(100, minimum=1),
            "learning_rate": Parameter(0.1, minimum=0),
            "seed": Parameter(0, minimum=0),
            "data_dir": Parameter(""),
        },
    ),
    "images": BuiltinRecipe(
        factory="kfp_trainjob.trainer.recipes.images:recipe",
        parameters={
            "data": Parameter(""),
            "arch": Parameter(""),
            "pretrained": Parameter(True),
            "image_size": Parameter(0, minimum=0, maximum=MAX_IMAGE_SIZE),
            "epochs": Parameter(3, minimum=1),
            "batch_size": Parameter(0, minimum=0),
            "learning_rate": Parameter(0.0, minimum=0),
            "seed": Parameter(0, minimum=0),
            "data_dir": Parameter(""),
            "encoding": Parameter("", is_optional=True),
        },
        # With no data and no model named, it is the reference training, which holds nothing out.
        fallback="fashion-mnist",
        fallback_unless=("data", "arch"),
    ),
    "text": BuiltinRecipe(
        factory="kfp_trainjob.trainer.recipes.text:recipe",
        parameters={
            "model": Parameter("", is_required=True),
            "data": Parameter("", is_required=True),
            "task": Parameter("classification", among=("classification", "sft")),
            "method": Parameter("full", among=("full", "lora", "osft")),
            "text_column": Parameter(""),
            "label_column": Parameter(""),
            "encoding": Parameter("", is_optional=True),
            "max_length": Parameter(512, minimum=8),
            "epochs": Parameter(3, minimum=1),
            "batch_size": Parameter(16, minimum=1),
            "learning_rate": Parameter(0.0, minimum=0),
            "seed": Parameter(0, minimum=0),
        },
    ),
}
# The parameters of a built-in recipe that say which raw examples there are.
DATA_PARAMETERS = ("data", "data_dir", "encoding", "text_column", "label_column")
# The pip names that differ from their modules', and the extra that has a module.
DISTRIBUTIONS = {"PIL": "pillow", "mlflow": "mlflow-skinny"}
EXTRAS = dict.fromkeys(["transformers", "peft", "pyarrow", "datasets"], "transformers")
EXTRAS |= {"timm": "timm", "mlflow": "tracking", "tensorboard": "tracking"}


def image_set(data: str) -> str:
    """The name of a set that is known by one. Empty for the user's own images."""
    known = {"": "fashion-mnist", "fashionmnist": "fashion-mnist", "cifar10": "cifar-10"}
    return (known | {"mnist": "mnist"}).get(re.sub(r"[-_ ]", "", data.lower()), "")


def modules_of(recipe: str, params: Mapping[str, Any]) -> list[str]:
    """What a built-in recipe needs beside torch, NumPy and safetensors."""
    data, arch, model = (str(params.get(name, "")) for name in ("data", "arch", "model"))
    s3 = ["boto3"] * any(uri.startswith("s3://") for uri in (data, model))
    if recipe == "images":
        timm = ["timm"] * bool(re.search(r"[./]", arch))
        reads_files = not image_set(data) or str(params.get("data_dir")).lower().endswith(".zip")
        return ["PIL", "torchvision", *timm, *["chardet"] * reads_files, *s3]
    if recipe == "text":
        tuning = ["peft"] * (params.get("method", "full") != "full")
        hub = ["datasets"] * data.startswith("hf://")
        return ["transformers", "pyarrow", "chardet", *tuning, *hub, *s3]
    return []


# Official images, which get the site's `requirement`. Never a name that is free to take.
STOCK_IMAGES = {
    "launcher": "python:3.11-slim",
    "runtime": "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime",
}

# Each format, with the packages that writing and reloading it needs beside its framework.
EXPORT_FORMATS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "onnx-int8": ("onnx", "onnxscript", "onnxruntime"),
    "transformers": (),
    "pt2": (),
    "safetensors": (),
    "keras": (),
    "savedmodel": (),
    "native": (),
}
INPUT_DTYPES = ("float32", "float64", "float16", "int64", "int32", "uint8")
LOSSY_FORMATS = frozenset({"onnx-int8"})
TASKS = ("multiclass", "binary", "multilabel", "regression", "custom")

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

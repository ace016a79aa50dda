"""What can be found wrong on the machine of a step, before any job starts."""

import os
from typing import Any

from kfp_trainjob.components.config import kind_rules
from kfp_trainjob.components.config.step_arguments import Arguments
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.components.steps.common.context import KUBERNETES, LOCAL, Context
from kfp_trainjob.contract import uris
from kfp_trainjob.contract.catalog import RECIPES, image_set, modules_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.export_formats import EXPORT_FORMATS
from kfp_trainjob.contract.pod import step_pod
from kfp_trainjob.storage import settings
from kfp_trainjob.storage.backends.base import check_writable
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.data import sources
from kfp_trainjob.trainer.data.builtin import fashion_mnist_data
from kfp_trainjob.trainer.runtime import pip_install

MODEL_MODULES = ("torch", "numpy", "safetensors")


def modules_for(step: str, arguments: Arguments, family: str = "torch") -> list[str]:
    """What must be importable where the step's model is. `family` is that of the model."""
    if step == "train":
        return list(MODEL_MODULES) if arguments.get("recipe") else ["torch"] * (family == "torch")
    is_torch = family in ("torch", "transformers")
    formats = arguments.get("formats", ["onnx"] * is_torch) if step == "export" else []
    known = [] if formats is LATER else [name for name in formats if name is not LATER]
    if is_torch:
        return [*MODEL_MODULES, *(module for name in known for module in EXPORT_FORMATS[name])]
    if family == "keras":
        return ["numpy", "tensorflow", *["tf2onnx", "onnxruntime"] * ("onnx" in known)]
    return ["numpy"]


def check(step: str, arguments: Arguments, context: Context) -> None:
    scheme = context.storage.scheme
    if step == "train":
        check_reachable(context)
    if step != "train" and scheme == "pvc" and not os.path.isdir(context.storage.mount):
        raise UsageError(
            f"{step} cannot read {context.storage}: that claim is not mounted where it runs.",
            fix="Use s3:// storage with --cluster, or compile the pipeline with a site file "
            "that names the claim and run it on KFP.",
        )
    runs_here = context.backend == LOCAL if step == "train" else not context.in_pod
    if runs_here and step in ("train", "evaluate", "export"):
        family = "" if arguments.keys() & {"any_framework", "load", "manifest"} else "torch"
        if step == "train":
            kind_rules.check(arguments, context.site, may_be_remote=False)
            family = family and kind_rules.of(arguments, context.site)[1]
        pip_install.require(modules_for(step, arguments, family), f"The {step} step")
    with settings.using(context.storage_settings):
        if step in ("export", "promote") or (step == "train" and context.reaches_storage):
            _check_writable(context)
        if step == "train" and runs_here:
            _check_data(arguments)


def _check_writable(context: Context) -> None:
    try:
        check_writable(str(context.storage))
    except UsageError as error:
        if context.in_pod and context.storage.scheme == "pvc":
            error.fix = f"{error.fix} {step_pod.sharing_fix()}"
        raise


def check_reachable(context: Context) -> None:
    if context.backend == KUBERNETES and context.storage.scheme == "folder":
        raise UsageError(
            f"The job's pods cannot reach the folder {context.storage}.",
            fix="Use s3://bucket/prefix or pvc://claim/path as the storage.",
        )


def check_warm_start(arguments: Arguments, context: Context) -> None:
    """For a new run alone: a job that has a save resumes without its warm start."""
    if arguments.get("warm_start", LATER) is LATER:
        return
    source = uris.parse(arguments["warm_start"], context.storage)
    if context.backend == LOCAL or (source.scheme == "s3" and context.reaches_storage):
        with settings.using(context.storage_settings):
            Committed.open(str(source)).with_weights()


def _check_data(arguments: Arguments) -> None:
    """Paths are made absolute, since the job and later steps may run in other folders."""
    recipe = arguments.get("recipe", "")
    params: Any = arguments.get("params", {})
    if recipe not in RECIPES or params is LATER:
        return
    if any(params.get(name) is LATER for name in ("data_dir", "data", "model")):
        return
    pip_install.require(modules_of(recipe, params), f"The recipe {recipe}")
    data = params.get("data") or ""
    model = params.get("model") or ""
    named = image_set(data) if recipe != "text" else ""
    is_path = {
        "data_dir": params.get("data_dir"),
        "data": not named and not data.startswith("hf://"),
        "model": os.path.isdir(model) or model.startswith((".", "/", "~")),
    }
    for name in (name for name in is_path if is_path[name]):
        params[name] = str(uris.parse(params[name]))
    if is_path["model"]:
        sources.check(params["model"])
    if named == "fashion-mnist":
        fashion_mnist_data.check(params.get("data_dir") or "")
    elif is_path["data"]:
        sources.check(params["data"])

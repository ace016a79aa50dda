"""Checks the data and the model that a built-in recipe is given, before its job starts here."""

import os

from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import uris
from kfp_trainjob.contract.catalog import RECIPES, image_set, modules_of
from kfp_trainjob.contract.params import Object
from kfp_trainjob.trainer.data import sources
from kfp_trainjob.trainer.data.builtin import fashion_mnist_data
from kfp_trainjob.trainer.runtime import pip_install


def check(recipe: str, params: Object) -> Object:
    """Return the parameters with absolute paths, since the job may run in another folder."""
    if recipe not in RECIPES or params is LATER:
        return params
    if any(params.get(name) is LATER for name in ("data_dir", "data", "model")):
        return params
    pip_install.require(modules_of(recipe, params), f"The recipe {recipe}")
    data, model = params.get("data") or "", params.get("model") or ""
    named = image_set(data) if recipe != "text" else ""
    is_path = {
        "data_dir": params.get("data_dir"),
        "data": not named and not data.startswith("hf://"),
        "model": os.path.isdir(model) or model.startswith((".", "/", "~")),
    }
    params = params | {name: str(uris.parse(params[name])) for name in is_path if is_path[name]}
    if is_path["model"]:
        sources.check(params["model"])
    if named == "fashion-mnist":
        fashion_mnist_data.check(params.get("data_dir") or "")
    elif is_path["data"]:
        sources.check(params["data"])
    return params

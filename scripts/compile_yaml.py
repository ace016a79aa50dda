"""Writes the YAML that is committed beside each component and pipeline."""

import importlib
import os
import pkgutil
from pathlib import Path

from kfp_trainjob import components, pipelines
from kfp_trainjob.client.compiled_pipeline import to_yaml
from kfp_trainjob.components._dsl import component
from kfp_trainjob.components.config import step_table
from kfp_trainjob.contract import env


def compiled() -> dict[Path, str]:
    os.environ.pop(env.SITE, None)
    found = {}
    for step in step_table.STEPS:
        if step.name in components.__all__:
            found[Path(components.__path__[0], step.name)] = component.standalone(step)
    for _, name, _ in pkgutil.iter_modules(pipelines.__path__):
        module = importlib.import_module(f"{pipelines.__name__}.{name}")
        found[module.__file__] = getattr(module, name)
    return {Path(source).with_suffix(".yaml"): to_yaml(made) for source, made in found.items()}


if __name__ == "__main__":
    for path, text in compiled().items():
        path.write_text(text)

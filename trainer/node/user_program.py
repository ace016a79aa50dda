"""Gives the user's program its packages, its variables and its command line."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from kfp_trainjob.contract import catalog, env
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.pod import output_token
from kfp_trainjob.trainer.runtime import pip_install


def install_packages(spec: JobSpec, framework_modules: Sequence[str]) -> None:
    os.environ.update({"PYTHONUNBUFFERED": "1", env.STORAGE: spec.storage})
    # `python` in the user's command must be the Python that has their packages.
    pip_install.prepend("PATH", os.path.dirname(sys.executable))
    modules = list(framework_modules)
    if spec.recipe or (spec.warm_start and "torch" in modules):
        modules += ["torch", "numpy", "safetensors"]
    modules += catalog.modules_of(spec.recipe, spec.params)
    if any(uri.startswith("s3://") for uri in (spec.folder, spec.warm_start)):
        modules.append("boto3")
    pip_install.provide(
        list(dict.fromkeys(modules)),
        spec.packages,
        purpose="Training",
        in_pod=spec.in_pod,
        index=spec.pip_index,
    )


def command(spec: JobSpec, output_dir: Path | str) -> list[str]:
    entrypoint = [sys.executable, "-m", "kfp_trainjob.trainer.node.entrypoint"]
    if spec.recipe:
        words = [*entrypoint, "recipe", spec.recipe]
    elif spec.function:
        words = [*entrypoint, "function", spec.function]
    elif spec.script:
        interpreter = "bash" if spec.script.lower().endswith(".sh") else sys.executable
        words = [interpreter, os.path.join(".", spec.script)]
    else:
        words = spec.command
    return [output_token.expand(word, output_dir) for word in [*words, *spec.args]]

"""Installs packages beside an environment, never into it.

Stock images refuse a plain `pip install` (PEP 668), and a laptop's environment is its owner's.
"""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.catalog import DISTRIBUTIONS, EXTRAS
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import say
from kfp_trainjob.trainer.scratch import cached

_FRAMEWORKS = {"tensorflow", "ray", "jax", "xgboost"}


def missing(modules: Iterable[str]) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def require(modules: Iterable[str], purpose: str) -> None:
    if absent := missing(modules):
        extras = ",".join(dict.fromkeys(EXTRAS.get(name, "local") for name in absent))
        raise UsageError(
            f"{purpose} needs {', '.join(absent)}, which this Python lacks.",
            fix="Install that, or name it in packages=."
            if set(absent) <= _FRAMEWORKS
            else f"Install the extra '{extras}' of kfp-trainjob: pip install '.[{extras}]' in its "
            f"checkout, or add [{extras}] to the wheel or URL that you installed.",
        )


def provide(
    modules: Sequence[str], packages: Sequence[str], *, purpose: str, in_pod: bool, index: str = ""
) -> None:
    """Makes `modules` and the user's `packages` importable here and in child processes.

    A pod's image gets the modules that it lacks. A laptop is told which extra holds them.
    """
    if not in_pod:
        require([name for name in modules if not packages or name not in _FRAMEWORKS], purpose)
    # A framework must match the image's CUDA, so it is installed only when the user asks for it.
    lacking = [
        name for name in missing(modules) if name not in {"torch", "torchvision", *_FRAMEWORKS}
    ]
    wanted = [*packages, *(DISTRIBUTIONS.get(name, name) for name in lacking)]
    if wanted:
        folder = str(install(wanted, index))
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
        prepend("PYTHONPATH", folder)
        prepend("PATH", os.path.join(folder, "bin"))
    if absent := missing(modules):
        raise UsageError(
            f"{purpose} needs {', '.join(absent)}, which the image lacks.",
            fix="Choose an image that has it, through image= or the site file.",
        )


def prepend(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))


def install(requirements: Sequence[str], index: str = "") -> Path:
    """A cached folder with what `requirements` need and this environment lacks."""
    # What is lacking depends on what is installed, so that is part of the key.
    present = sorted(f"{d.name}={d.version}" for d in importlib.metadata.distributions())
    key = json.dumps([sys.version, sys.prefix, present, index, sorted(requirements)])
    options = ["--index-url", index] if index else []

    def fill(folder: Path) -> None:
        say(f"Installing {', '.join(requirements)}")
        # `--target` alone ignores what is installed, and would fetch a second torch.
        report = folder / "pip-report.json"
        _pip(["--dry-run", "--report", str(report), *options, "--", *requirements], requirements)
        lacking = [_pinned(item) for item in json.loads(report.read_bytes())["install"]]
        if lacking:
            _pip(["--no-deps", "--target", str(folder), *options, "--", *lacking], requirements)

    return cached(f"packages/{hashlib.sha256(key.encode()).hexdigest()[:20]}", fill)


def _pinned(item: dict[str, Any]) -> str:
    name, source = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    url = source["url"]
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := source.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{name} @ {url}"


def _pip(arguments: list[str], requirements: Sequence[str]) -> None:
    quiet = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-warn-script-location"]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *quiet, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise UsageError(
            f"pip could not install {', '.join(requirements)}.",
            fix="Check the names, and that pip 23.1 or later is there. Without access to a "
            "package index, set pip_index in the site file or use an image that has them.",
            evidence="\n".join(done.stdout.splitlines()[-10:]),
        )

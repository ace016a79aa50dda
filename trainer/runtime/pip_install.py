"""Installs packages beside an environment, never into it.

Stock images refuse a plain `pip install` (PEP 668), and a laptop's environment is its owner's.
"""

import contextlib
import fcntl
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError, explaining_full_disk
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.trainer.runtime import cache

# The pip names that differ from their modules', and the extra that has a module.
DISTRIBUTIONS = {"PIL": "pillow", "mlflow": "mlflow-skinny"}
EXTRAS = dict.fromkeys(["transformers", "peft", "pyarrow", "datasets"], "transformers")
EXTRAS |= {"timm": "timm", "mlflow": "tracking", "tensorboard": "tracking"}
_FRAMEWORKS = {"tensorflow", "ray", "jax", "xgboost"}
# Building a project or running a pipeline writes these folders inside the project.
_BY_PRODUCTS = ("build", "dist", "__pycache__", uris.DEFAULT_STORAGE)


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
    """Make `modules` and the user's `packages` importable here and in child processes.

    A pod's image gets the modules that it lacks. A laptop is told which extra holds them.
    """
    if not in_pod:
        require([name for name in modules if not packages or name not in _FRAMEWORKS], purpose)
    # A framework must match the image's CUDA, so it is installed only when the user asks for it.
    frameworks = {"torch", "torchvision", *_FRAMEWORKS}
    lacking = [name for name in missing(modules) if name not in frameworks]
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
    """Return a cached folder with what `requirements` resolve to and this environment lacks."""
    # What is lacking depends on what is installed, so that is part of the key.
    present = sorted(f"{d.name}={d.version}" for d in importlib.metadata.distributions())
    python = [sys.version, sys.prefix, present, index]
    options = ["--index-url", index] if index else []
    key = _key([python, sorted(requirements)])
    name = f"packages/{key}"
    last = cache.cached(f"resolved/{key}", lambda _: None) / "last.json"

    def version_of(items: list[dict[str, Any]]) -> str:
        return _key(sorted([_pinned(item), _content(item)] for item in items))

    def fill(folder: Path) -> None:
        logger.info(f"Installing {', '.join(requirements)}")
        if lacking := [_pinned(item) for item in items]:
            _pip(["--no-deps", "--target", str(folder), *options, "--", *lacking], requirements)

    with explaining_full_disk(last.parent, cache.LARGER_DISK), open(f"{last}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pip builds a local project in its own folder.
        version, items = "", []
        with contextlib.suppress(OSError, ValueError):
            items = json.loads(last.read_bytes())
            version = version_of(items)
        has_earlier = bool(version) and cache.path_of(name, version).is_dir()
        # With a copy to fall back on, a laptop that is offline need not wait for pip's retries.
        fail_fast = ["--retries", "1", "--timeout", "10"] if has_earlier else []
        try:
            items = _resolve(requirements, [*options, *fail_fast])
        except UsageError:
            if not (has_earlier and (earlier := cache.existing(name, version))):
                raise
            names = ", ".join(f"{i['metadata']['name']} {i['metadata']['version']}" for i in items)
            logger.info(
                f"note: pip cannot resolve the packages now, so its last result is used: {names}"
            )
            return earlier
        folder = cache.cached(name, fill, version_of(items))
        last.write_text(json.dumps(items))
        return folder


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _resolve(requirements: Sequence[str], options: list[str]) -> list[dict[str, Any]]:
    """`--target` alone ignores what is installed, and would fetch a second torch."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        _pip(["--dry-run", "--report", str(report), *options, "--", *requirements], requirements)
        return list(json.loads(report.read_bytes())["install"])


def _content(item: dict[str, Any]) -> str:
    """Return what tells two builds of one version apart."""
    source = item["download_info"]
    url = urllib.parse.urlsplit(source["url"])
    if url.scheme != "file" or "vcs_info" in source:
        return _key(source.get("archive_info"))
    path = Path(urllib.parse.unquote(url.path))
    if path.is_file():
        return commit_protocol.measure(path).sha256
    stamps = []
    for parent, folders, names in os.walk(path):
        skipped = _BY_PRODUCTS if parent == str(path) else ("__pycache__",)
        folders[:] = [
            name
            for name in folders
            if name not in skipped and not name.startswith(".") and not name.endswith(".egg-info")
        ]
        files = filter(Path.is_file, (Path(parent, name) for name in names))
        stamps += [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _key(sorted(stamps))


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

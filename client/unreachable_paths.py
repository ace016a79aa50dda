"""Finds the paths among a step's arguments that its pods will not have."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kfp_trainjob.components._dsl.inspect_pipeline import PlannedStep
from kfp_trainjob.components.config import argument_template, job_options
from kfp_trainjob.components.config.fields import Arguments
from kfp_trainjob.contract import env, params, uris
from kfp_trainjob.contract.catalog import RECIPES, image_set
from kfp_trainjob.contract.pod import env_relevance

# These go to the user's code, and may be any text.
_FREE = ("command", "args", "params", "model_args", "data_args")
# An image has its own.
_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/opt", "/proc", "/sys", "/usr", "/var/lib")
_PVC = re.compile(rf"(?:(?i:pvc)://|{env.PVC_MOUNTS}/)([^/\s]+)")


@dataclass(frozen=True)
class UnreachablePath:
    path: str
    pvc: str = ""  # Empty for a path on this computer.


def unreachable(
    step: PlannedStep, checked: Arguments, volumes: Mapping[str, str]
) -> Iterator[UnreachablePath]:
    """`volumes` has the paths at which KFP mounts something in the step's pod, with its name."""
    arguments = checked.as_dict()
    if step.definition.runs_job:
        if arguments.keys() & {"manifest", "ray_cluster"}:
            return  # Those pods have mounts of their own.
        if (of_job := _of_job(step, checked)) is None:
            return
        volumes = of_job

    def is_mounted(word: str) -> bool:
        return any(map(PurePosixPath(word).is_relative_to, volumes))

    has_workdir = bool(arguments.get("image"))
    for word in _locations(checked):
        if pvc := _PVC.match(word):
            if not is_mounted(f"{env.PVC_MOUNTS}/{pvc[1]}"):
                yield UnreachablePath(word, pvc[1])
        elif not is_mounted(word) and _is_here(word, has_workdir):
            yield UnreachablePath(word)
    for word in _free_words(arguments):
        if pvc := _PVC.match(word):
            # The user's code may know where `mounts` has put a pvc:// path.
            if not (is_mounted(word) if word.startswith("/") else pvc[1] in volumes.values()):
                yield UnreachablePath(word, pvc[1])
        elif not is_mounted(word) and _is_the_users(word):
            yield UnreachablePath(word)


def _of_job(step: PlannedStep, checked: Arguments) -> dict[str, str] | None:
    """Return None where the run decides what the job mounts."""
    site, arguments = step.compiled_site(), checked.as_dict()
    given: dict[str, object] = {
        name: arguments[name] for name in ("mounts", "patch") if name in arguments
    }
    if argument_template.has_later(given):
        return None
    settings = job_options.combined(site, type(checked)().updated(given))
    volumes = {mount.path: mount.name for mount in job_options.as_mounts(settings.mounts)}
    for uri in (site.storage, arguments.get("warm_start")):
        if isinstance(uri, str) and (pvc := _PVC.match(uri)):
            volumes[f"{env.PVC_MOUNTS}/{pvc[1]}"] = pvc[1]
    for container in settings.patch.get("pod", {}).get("spec", {}).get("containers") or []:
        for mount in container.get("volumeMounts") or []:
            volumes[mount.get("mountPath", "")] = mount.get("name", "")
    return volumes


def _locations(checked: Arguments) -> list[str]:
    arguments = checked.as_dict()
    words = _strings(list(checked.as_dict(lambda rule: rule.is_location).values()))
    recipe, given = arguments.get("recipe"), arguments.get("params")
    if recipe in RECIPES and isinstance(given, dict):
        words += _strings(given.get("data_dir"))
        words += [
            word for word in _strings(given.get("data")) if recipe == "text" or not image_set(word)
        ]
        for word in _strings(given.get("model")):  # Else it is the name of one on the Hub.
            if os.path.isdir(word) or word.startswith((".", "/", "~")) or _PVC.match(word):
                words.append(word)
    return words


def _free_words(arguments: Mapping[str, Any]) -> list[str]:
    names = [name for name in _FREE if name != "params" or arguments.get("recipe") not in RECIPES]
    words = _strings([arguments.get(name) for name in names])
    if isinstance(given := arguments.get("env"), dict):  # A job makes its own cache folders.
        words += _strings(
            [value for name, value in given.items() if not env_relevance.is_exempt(name)]
        )
    return [word if _PVC.match(word) else word.rpartition("=")[2] for word in words]


def _strings(value: object) -> list[str]:
    leaves: list[object] = []
    params.map_leaves(value, leaves.append)
    return [leaf.strip() for leaf in leaves if isinstance(leaf, str) and leaf.strip()]


def _is_here(location: str, has_workdir: bool) -> bool:
    """A path that this computer lacks may be in the image, and so may a system folder."""
    if uris.is_alias(location) or re.match(r"(?i)(?!file:)\w+://", location):
        return False
    path = Path(uris.parse(location).path)
    if not location.lower().startswith(("/", "file:")):
        return not has_workdir or os.path.exists(path)
    is_system = any(map(path.is_relative_to, _SYSTEM))
    return _is_the_users(str(path)) or (os.path.exists(path) and not is_system)


def _is_the_users(word: str) -> bool:
    path, homes = Path(word), {Path.cwd(), Path(os.path.expanduser("~"))}
    homes -= {Path("/"), Path("/tmp"), *map(Path, _SYSTEM)}
    is_home = word == os.path.expanduser("~")
    return any(map(path.is_relative_to, homes)) and not is_home and os.path.exists(path)

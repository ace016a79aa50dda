"""What a checkpoint records about how it was made. Never a variable's value: it may be secret."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kfp_trainjob import __version__
from kfp_trainjob.contract import bundle, catalog
from kfp_trainjob.contract.job import JobSpec

_FRAMEWORKS = {
    "tensorflow": ("tensorflow", "tensorflow-cpu", "keras"),
    "mpi": ("mpi4py", "horovod", "deepspeed"),
    **{name: (name,) for name in ("ray", "jax", "xgboost")},
}
_FACTS = ("seed", "data_fingerprint", "device")


def describe(spec: JobSpec, code: Path | None) -> dict[str, Any]:
    """A checkpoint manifest's details, as far as they are known before the job runs."""
    model: dict[str, Any] = {}
    if spec.recipe:
        model = {"recipe": spec.recipe, "params": spec.params}
    elif spec.model:
        model = {"factory": spec.model, "params": spec.model_args}
    work = {key: getattr(spec, key) for key in ("recipe", "script", "function", "command", "args")}
    if spec.manifest:  # On a laptop, the command is taken from it.
        work = {"manifest": spec.manifest}
    named = [re.split(r"[^\w.-]", requirement)[0] for requirement in spec.packages]
    named += catalog.modules_of(spec.recipe, spec.params)
    return {
        "model": model,
        # Not in the provenance, which travels on with every export.
        "input_digests": spec.input_digests,
        "provenance": {
            "run_id": spec.run_id,
            "work": {key: value for key, value in work.items() if value},
            "code_digest": bundle.digest(code.read_bytes()) if code else None,
            "params": spec.params,
            "packages": spec.packages,
            "image": spec.image or None,
            "num_nodes": spec.nodes,
            "procs_per_node": spec.procs,
            "launch": spec.launch,
            "resources": spec.resources,
            "variables": spec.variables,
            **dict.fromkeys([*_FACTS, "parent"]),
            "hardware": _hardware(with_gpus=any("gpu" in name for name in spec.resources)),
            "versions": versions([*named, *_FRAMEWORKS.get(spec.framework, ())]),
        },
    }


def with_facts(details: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """`facts` are the warm start, and what the recipe loop knows."""
    known = {name: facts[name] for name in (*_FACTS, "parent") if name in facts}
    model = {**details["model"], **facts.get("model", {})}
    named = {"metric": facts["metric"]} if facts.get("metric") else {}
    return {**details, **named, "model": model, "provenance": {**details["provenance"], **known}}


def facts_of(details: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint of the series passes on to the final one."""
    known = {name: details["provenance"].get(name) for name in _FACTS}
    names = ("input", "classes", "preparation")
    model = {name: details["model"][name] for name in names if name in details["model"]}
    if parent := details["provenance"].get("parent"):
        known["parent"] = parent
    scored = {name: details.get(name) for name in ("step", "score", "metric")}
    return {**known, **scored, "model": model}


def outside_a_job() -> dict[str, Any]:
    """The details of a checkpoint that a plain script saves."""
    unknown: dict[str, Any] = {"work": {}, "params": {}, "packages": [], "parent": None}
    return {"model": {}, "provenance": {**unknown, "versions": versions([])}}


def _hardware(*, with_gpus: bool) -> dict[str, Any]:
    """What can change the last bits of a sum."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    found: dict[str, Any] = {
        "machine": platform.machine(),
        "threads": int(threads) if threads.isdecimal() else None,
    }
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        if named := re.search(r"model name\s*: (.+)", file.read(4096)):
            found["cpu"] = named[1]
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if with_gpus:
            names = subprocess.check_output(query, text=True, timeout=20).splitlines()
            found["gpu"] = ", ".join(sorted(set(names)))
    return found


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"kfp-trainjob": __version__, "python": platform.python_version()}
    for name in ("torch", "numpy", "safetensors", *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            found[name] = importlib.metadata.version(name)
    return found

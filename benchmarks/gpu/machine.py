"""Makes the checkout runnable with the Python at hand, and finds out what the machine has."""

import importlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What importing kfp loads. These are named only once it fails, as other releases need fewer.
_BEHIND_KFP = ["kfp_server_api", "docstring_parser", "kubernetes", "google.auth", "google.rpc"]
_BEHIND_KFP += ["cryptography", "cffi", "oauthlib", "requests_oauthlib", "websocket"]
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "google.rpc": "googleapis-common-protos",
    "kfp": "kfp, kfp-kubernetes, kfp-pipeline-spec",
    "websocket": "websocket-client",
    "yaml": "pyyaml",
}
_OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}


class Refusal(Exception):
    """This machine or this Python cannot run what was asked for."""


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    software: str


def prepare(scratch: Path) -> None:
    """Make the checkout importable as `kfp_trainjob`, here and in child processes, and offline."""
    # The repository's root is the package, and Python takes a package's name from its folder.
    (home := scratch / "path").mkdir()
    (home / "kfp_trainjob").symlink_to(ROOT)
    sys.path.insert(0, str(home))
    # The caller's entries are made absolute, because the rows work in other folders.
    given = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(home), *given])
    # The caller's site file or storage could lead to a cluster or a bucket.
    for name in [name for name in os.environ if name.startswith("KFP_TRAINJOB_")]:
        del os.environ[name]
    os.environ.update(_OFFLINE, PYTHONUNBUFFERED="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def require(modules: Iterable[str]) -> None:
    """Refuse, naming every one of `modules` that this Python lacks."""
    if absent := _absent(modules):
        raise _lacking(absent + _absent(_BEHIND_KFP) if "kfp" in absent else absent)


def examine(modules: Iterable[str]) -> Machine:
    """Import `modules` and look for a GPU in a child, so that this process holds none of it."""
    command = [sys.executable, "-m", __name__, *modules]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Refusal(f"{sys.executable} cannot import what the rows need. Its error is above.")
    found = json.loads(done.stdout.splitlines()[-1])
    if "absent" in found:
        raise _lacking([found["absent"], *_absent(_BEHIND_KFP)])
    return Machine(**found)


def _absent(modules: Iterable[str]) -> list[str]:
    """Looking for a submodule raises an error if its parent is absent, so that comes first."""
    find = importlib.util.find_spec
    return [name for name in modules if not (find(name.partition(".")[0]) and find(name))]


def _lacking(modules: list[str]) -> Refusal:
    wheels = (_DISTRIBUTIONS.get(name, re.sub("[._]", "-", name)) for name in modules)
    names = ", ".join(dict.fromkeys(wheels))
    return Refusal(
        f"{sys.executable} lacks {names}. Name another Python, as in "
        "`make gpu PYTHON=.venv/bin/python`, run `pip install '.[local,dev]'`, or unpack the "
        "missing wheels and their dependencies into a folder on PYTHONPATH."
    )


def _describe() -> Machine:
    import torch

    software = f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, "
    software += f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        return Machine("cpu", f"No GPU ({platform.machine()} CPU)", software)
    return Machine("cuda", torch.cuda.get_device_name(0), f"{software}, CUDA {torch.version.cuda}")


if __name__ == "__main__":
    try:
        for module in sys.argv[1:]:
            importlib.import_module(module)
        print(json.dumps(asdict(_describe())))
    except ModuleNotFoundError as error:
        print(json.dumps({"absent": error.name}))

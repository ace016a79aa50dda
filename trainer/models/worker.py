"""Runs evaluation and export in a process of their own.

Stored code and its packages then cannot clash with the step's, and a crash gets explained.
"""

import base64
import errno
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.errors import DiskFull, Error, explaining_full_disk, is_full, revive
from kfp_trainjob.contract.pod import env_references
from kfp_trainjob.contract.util.subprocesses import importing, module_command
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer import models
from kfp_trainjob.trainer.runtime import user_code


def run(task: str, options: Mapping[str, Any], code: str) -> dict[str, Any]:
    """`options` has the step's arguments; `code` is the step's own bundle, in base64."""
    with tempfile.TemporaryDirectory() as name, explaining_full_disk(name):
        folder = Path(name)
        order = {"task": task, "options": options, "code": code}
        (folder / "order.json").write_text(json.dumps(order))
        command = module_command(__name__, name)
        variables = _environment(options.get("env") or {})
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, env=variables, check=False)
        status = ended.returncode
        if not (folder / "reply.json").exists():
            if is_full(folder):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            ending = (
                f"was ended by signal {-status}" if status < 0 else f"exited with code {status}"
            )
            raise Error(f"The process that loads the model {ending}.", fix="Its output is above.")
        reply: dict[str, Any] = json.loads((folder / "reply.json").read_text())
    if error := reply.get("error"):
        raise revive(error)
    return reply


def _environment(given: Mapping[str, str]) -> dict[str, str]:
    variables = {**os.environ, **env_references.expand(given, os.environ)}
    # As in the job, this package and the installed ones come first.
    for name in given.keys() & os.environ.keys() & {"PATH", "PYTHONPATH"}:
        first = os.environ[name]
        if name == "PATH" and env_references.has_any(name, given[name]):
            first = os.path.dirname(sys.executable)  # The value says where the rest belongs.
        variables[name] = os.pathsep.join([first, variables[name]])
    return variables


def _perform(task: str, options: dict[str, Any], code: str, scratch: Path) -> dict[str, Any]:
    source = Committed.open(options["checkpoint"])
    with importing():
        from kfp_trainjob.trainer.evaluation import evaluate, rescoring
        from kfp_trainjob.trainer.export import export

        if models.of(source, options) == "torch":
            importlib.import_module("kfp_trainjob.trainer.models.torch")
            formats = options.get("formats", ["onnx"] * (task == "export"))
            if {"onnx", "pt2"} & set(formats):
                importlib.import_module("torch._dynamo")
            if "onnx" in formats:
                importlib.import_module("onnxscript")

    step_code = base64.b64decode(code) if code else None
    with models.opened(source, options, scratch / "source", step_code) as found:
        if task == "export":
            target = open_store(options["target"])
            with user_code.importable(step_code if options.get("data") else None):
                return {"digest": export.export(found, options, target, scratch).digest}
        with user_code.importable(step_code):
            if task == "compare":
                return rescoring.compare(found, options, scratch)
            return evaluate.evaluate(found, options)


def _main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_text())
    # For code that lives in an image's working folder.
    sys.path.append(str(Path.cwd()))
    try:
        with explaining_full_disk(folder):
            reply = _perform(**order, scratch=folder)
    except Error as error:
        reply = {"error": error.as_dict()}
    try:
        with explaining_full_disk(folder):
            (folder / "reply.partial").write_text(json.dumps(reply))
            (folder / "reply.partial").rename(folder / "reply.json")
    except DiskFull as error:
        error.log()
        sys.exit(error.exit_status)
    gc.freeze()  # Or Python spends a second on its way out.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))

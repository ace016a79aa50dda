"""Runs one lightweight component in this Python, in place of its container command."""

import json
import logging
import os
import re
import runpy
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from kfp_trainjob.contract.errors import DiskFull, Error, UsageError, explaining_full_disk
from kfp_trainjob.contract.util.subprocesses import module_command
from kfp_trainjob.trainer.runtime import pip_install

_SOURCE = "ephemeral_component.py"
_PIP = re.compile(r"python3 -m pip install (.*?)(?= &&)")


def check_runnable(name: str, command: Sequence[str]) -> None:
    if not any(_SOURCE in word for word in command):
        raise UsageError(
            f"The step {name} is a container component, and needs a KFP server.",
            fix="Compile the pipeline and upload it, or make the step a @dsl.component function.",
        )


def prepare(folder: Path, command: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Write the step's source and arguments into its folder, and return the command to run."""
    source = next(i for i, word in enumerate(command) if _SOURCE in word) + 1
    (folder / _SOURCE).write_text(command[source], encoding="utf-8")
    order = {"arguments": list(arguments), "packages": _packages(command[:source])}
    (folder / "step.json").write_text(json.dumps(order))
    return module_command(__name__, str(folder))


def _packages(command: Sequence[str]) -> list[str]:
    """Return the `packages_to_install` that kfp wrote into the container's command."""
    found = []
    for line in (match for word in command for match in _PIP.findall(word)):
        # kfp quotes the requirements, and not its options.
        found += [shlex.split(word)[0] for word in re.findall(r"'[^']*'|\"[^\"]*\"", line)]
    return [name for name in found if not name.startswith(("kfp==", "-", "typing-extensions>=3"))]


def _main(folder: Path) -> None:
    order = json.loads((folder / "step.json").read_text())
    try:
        pip_install.provide([], order["packages"], purpose="The step", in_pod=False)
    except Error as error:
        error.log()
        sys.exit(error.exit_status)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # The executor's own lines repeat every input, the encoded code among them.
    logging.root.addFilter(lambda record: record.module != "executor_main")
    for noisy in ("boto3", "botocore"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
    os.environ["_KFP_RUNTIME"] = "true"
    sys.argv[1:] = ["--component_module_path", str(folder / _SOURCE), *order["arguments"]]
    try:
        with explaining_full_disk(folder):
            runpy.run_module("kfp.dsl.executor_main", run_name="__main__")
    except DiskFull as error:
        error.log()
        sys.exit(error.exit_status)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))

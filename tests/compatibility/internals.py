"""All that these tests know of kfp-trainjob's internals. When those move, change only this file."""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from kfp import dsl
from kfp.dsl.executor_main import executor_main

from kfp_trainjob.client.local.runner import Runner
from kfp_trainjob.components._steps import CONTRACT, run_step
from kfp_trainjob.components.steps.common import artifacts
from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError, revive
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.models import worker
from kfp_trainjob.trainer.runtime import warm_start

__all__ = [
    "UsageError",
    "copy_evaluation",
    "fetch_warm_start",
    "keep_steps_in_process",
    "promote_artifacts",
]


def keep_steps_in_process(monkeypatch):
    """Spare each step's start of Python, kfp and torch. A training job keeps its own processes."""
    monkeypatch.setattr(Runner, "_execute", _execute_step)
    monkeypatch.setattr(worker, "run", _run_task)
    # Freezing would keep every earlier test's garbage for good.
    monkeypatch.setattr("gc.freeze", lambda: None)


def _execute_step(_runner, step, _command, variables, _grace):
    folder = step.folder
    arguments = json.loads((folder / "step.json").read_text())["arguments"]
    argv = ["step", "--component_module_path", str(folder / "ephemeral_component.py"), *arguments]
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("signal.signal"),  # Steps run outside the main thread.
        mock.patch.object(sys, "argv", argv),
    ):
        try:
            executor_main()
        except SystemExit:
            raise revive(json.loads(Path(variables[env.ERROR_FILE]).read_text())) from None


def _run_task(request):
    with tempfile.TemporaryDirectory() as scratch:
        sent = type(request).from_json(json.loads(json.dumps(request.to_json())))
        reply = json.dumps(worker.perform(sent, Path(scratch)).to_json())
    return request.read_result(json.loads(reply))


def copy_evaluation(source, target):
    """Read an `evaluation` artifact into its dataclass, and write that to another file."""
    record = artifacts.read_evaluation(dsl.Artifact(uri=str(source)))
    artifacts.write_evaluation(dsl.Artifact(uri=str(target)), record)


def fetch_warm_start(uri, folder):
    """Fill the folder that a job finds in $KFP_TRAINJOB_WARM_START_DIR."""
    warm_start.fetch(Committed.open(uri).with_weights(), folder)


def promote_artifacts(folder, model, evaluation, **arguments):
    """Run `promote` on two artifact files, and return its outputs `promoted` and `reason`.

    A pipeline takes an evaluation only from an `evaluate` step of its own.
    """
    inputs = {"arguments": json.dumps(arguments), "site": "", "run_id": "golden"}
    for name, path in {
        "model": model,
        "evaluation": evaluation,
        "report": folder / "report",
    }.items():
        inputs[name] = dsl.Artifact(uri=str(path))
    with mock.patch.dict(os.environ, {env.BACKEND: "local"}):
        return run_step("promote", inputs, contract=CONTRACT)[:2]

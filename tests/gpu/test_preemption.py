"""A training on the device that is preempted loses no step, and changes no bit."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from kfp_trainjob.contract.util.processes import descendants
from measure import COMMAND
from messages import RESTARTING, RESUMED, lines_with

pytestmark = pytest.mark.gpu

PIPELINE = """
from kfp import dsl
from kfp_trainjob.components import train

@dsl.pipeline
def preempted(gpus: int) -> str:
    task = train(code="preempted.py", recipe="preempted:recipe", resources_per_node={"gpu": gpus})
    return task.outputs["checkpoint_uri"]
"""


def preempt(root):
    """Signal the node as the kubelet would. Its guard has the same words later in its command."""
    for pid in descendants(root):
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        if "kfp_trainjob.trainer.node.bootstrap" in words[:4]:
            return os.kill(pid, signal.SIGTERM)
    raise AssertionError("The run has no node.")


def train(folder, gpus, preempt_at=None):
    """Return the log and the checkpoint's folder."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("preempted.py"), folder)
    (folder / "pipeline.py").write_text(PIPELINE)
    go, log = folder / "go", ""
    if preempt_at is None:
        go.touch()
    command = [*COMMAND, "run", "pipeline.py", "--json", "-p", f"gpus={gpus}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"GO": str(go)}, **pipes) as run:
        try:
            for line in run.stderr:
                log += line
                if f"made step {preempt_at}." in line:
                    preempt(run.pid)
                if RESTARTING.search(line):
                    go.touch()
            assert run.wait() == 0, log[-6000:]
            return log, Path(json.loads(run.stdout.read())["Output"])
        finally:
            run.kill()


def steps_made(log):
    return [int(number) for number in re.findall(r"made step (\d+)\.", log)]


def test_a_preempted_training_resumes_and_ends_with_the_same_weights(
    device, gpus, backend, tmp_path
):
    _, expected = train(tmp_path / "plain", gpus)
    log, checkpoint = train(tmp_path / "preempted", gpus, preempt_at=4)

    assert len(lines_with(log, device.type, backend)) == 2
    assert 4 <= int(RESUMED.search(log)[1]) < 20  # Within the first epoch.
    assert steps_made(log) == list(range(1, 41))
    weights = "model.safetensors"
    assert (checkpoint / weights).read_bytes() == (expected / weights).read_bytes()

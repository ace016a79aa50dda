import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from helpers import ROOT


def descendants(pid):
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, path.read_text().split()):
            yield child
            yield from descendants(child)


@pytest.mark.parametrize(
    ("library", "nodes", "last", "result"),
    [
        ("transformers", 1, 750, "model.safetensors"),
        ("transformers", 2, 375, "model.safetensors"),
        ("lightning", 2, 2000, "line.ckpt"),
    ],
)
def test_a_preempted_script_resumes_and_finishes(library, nodes, last, result, start, tmp_path):
    pipeline = f"{ROOT}/examples/own_trainer/pipelines.py:{library}"
    running = start(
        sys.executable, "-m", "kfp_trainjob.cli", "run", pipeline, "-p", f"num_nodes={nodes}"
    )
    running.expect(" examples/s", seconds=150, times=2)
    for pid in descendants(running.process.pid):
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        if "kfp_trainjob.trainer.bootstrap" in words[:4]:
            os.kill(pid, signal.SIGTERM)
            break
    log = running.finish(0, 300)

    (stopped,) = set(re.findall(r"stopped at step (\d+)", log))
    after = log.partition(f"Resuming from step {stopped}")[2]
    steps = [int(step) for step in re.findall(r"  step (\d+)/", after)]
    assert 0 < int(stopped) < steps[0] < steps[-1] == last
    (manifest,) = tmp_path.glob("*/checkpoints/*/final/manifest.json")
    assert result in json.loads(manifest.read_text())["files"]

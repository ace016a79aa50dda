"""A real Jupyter kernel runs the notebook of docs/client.md."""

import html
import json
import os
import sys

import pytest
import torch
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from safetensors.torch import load_file

from kfp_trainjob import Client
from messages import JOB_STARTED, STOPPED_AND_SAVED, assert_names
from testbed.snippets import snippet

ENDLESS = """
import time
from kfp_trainjob.trainer import Checkpointer

def loop():
    with Checkpointer(state={"model": Net()}) as checkpointer:
        for step in range(1, 10**6):
            print("made step", step, flush=True)
            time.sleep(0.05)
            checkpointer.step(step)

def endless():
    train(code=loop)

Client().run(endless)
"""


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(
            transport="tcp", ip="127.0.0.1", connection_file=str(folder / "kernel.json")
        )
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        own = {"IPYTHONDIR": str(folder / "ipython"), "JUPYTER_RUNTIME_DIR": str(folder)}
        self.manager.start_kernel(cwd=str(folder), env={**os.environ, **own})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, cell, interrupt_at=None):
        """Returns the cell's reply, the text that was streamed into it, and what it displays."""
        text, shown = [], {}

        def receive(message):
            nonlocal interrupt_at
            text.append(message["content"].get("text", ""))
            shown.update(message["content"].get("data", {}))
            if interrupt_at and interrupt_at in "".join(text):
                interrupt_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            cell, output_hook=receive, timeout=200, stop_on_error=False
        )
        return reply["content"], "".join(text), shown


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.mark.process
def test_a_kernel_trains_a_class_from_another_cell_and_an_interrupt_saves(kernel, tmp_path):
    definitions = snippet("docs/client.md", "class Net")
    for cell in (definitions.replace("32", "5"), definitions):
        assert kernel.run(cell)[0]["status"] == "ok"
    reply, log, shown = kernel.run(snippet("docs/client.md", "def circle"))
    assert reply["status"] == "ok", (log, reply)
    assert_names(log, JOB_STARTED, "The last loss")

    storage = tmp_path / "kfp-trainjob-runs"
    (run,) = Client().runs(storage=storage)
    (weights,) = storage.glob("exports/*/model.safetensors")
    exec(definitions, names := {})
    model, (inputs, labels) = names["Net"](), names["points"]()
    model.load_state_dict(load_file(weights))  # It has the width of the second definition.
    accuracy = torch.eq(model(inputs).argmax(1), labels).double().mean().item()
    assert run.outputs == {"Output": pytest.approx(accuracy)}
    assert accuracy > 0.9
    assert json.dumps(run.outputs["Output"]) in shown["text/html"]
    assert {"train", "evaluate"} <= {report.parent.name for report in run.reports}
    assert all(html.escape(report.read_text()) in shown["text/html"] for report in run.reports)

    reply, log, _ = kernel.run(ENDLESS, interrupt_at="made step 3")
    stopped, _ = Client().runs(storage=storage)
    assert (reply["ename"], stopped.state) == ("Interrupted", "CANCELED"), log
    assert stopped.id in reply["evalue"]
    (save,) = storage.glob("checkpoints/*/*/step-*/manifest.json")
    assert json.loads(save.read_text())["step"] == int(STOPPED_AND_SAVED.search(log)[1])

import functools
import json
import sys
import uuid

import pytest
import torch
from compatibility import internals, samples
from golden_samples import outputs


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """With tiny models, a second thread only spins and slows the other test workers."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return functools.cache(lambda name: samples.unpack(name, tmp_path_factory.mktemp("golden")))


@pytest.fixture
def sample(name, unpacked, tmp_path, monkeypatch):
    """The sample that the test's parameter `name` names, as the storage of every command."""
    own = samples.copy(name, unpacked(name), tmp_path / "moved")
    monkeypatch.setenv("KFP_TRAINJOB_STORAGE", str(own.storage))
    return own


@pytest.fixture
def command(call, monkeypatch):
    """Runs the command in this process, and returns its JSON result."""
    internals.keep_steps_in_process(monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))  # A pipeline file's folder is added to it.
    return lambda *words: json.loads(call(*words, "--json").out)


@pytest.fixture
def step(command, tmp_path):
    """Runs a pipeline that has one step, and returns the output of that name."""

    def step(kind, output, /, **arguments):
        path = tmp_path / f"{kind}_{uuid.uuid4().hex}.py"
        path.write_text(outputs.one_step_pipeline(kind, output, arguments))
        return command("run", path)["Output"]

    return step

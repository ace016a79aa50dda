"""Saving and restoring a state that is on the device."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from kfp_trainjob.trainer import Checkpointer
from kfp_trainjob.trainer.checkpoint.tensors import device_to_host

pytestmark = pytest.mark.gpu

RESTORE = """
import sys, torch
from kfp_trainjob.trainer import Checkpointer

assert not torch.cuda.is_available()
model, notes = torch.nn.Linear(4, 4), {}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
state = {"model": model, "optimizer": optimizer, "notes": notes}
assert Checkpointer(sys.argv[1], state).restore() == 1
model(notes["batch"]).square().sum().backward()
optimizer.step()
torch.save(model.weight, sys.argv[2])
"""


@pytest.mark.parametrize("has_room", [True, False])
def test_a_save_holds_its_own_step_whatever_the_next_one_does(
    has_room, device, keep_busy, tmp_path, monkeypatch
):
    monkeypatch.setattr(device_to_host, "_has_room", lambda *_: has_room)
    extra = {"nested": [torch.zeros(2**24, device=device)]}
    with Checkpointer(tmp_path, {"extra": extra}) as checkpointer:
        checkpointer.save(0)  # Allocating pinned buffers would wait for the GPU, and hide a race.
        checkpointer.wait()
        keep_busy(10**8)
        extra["nested"][0].add_(2)
        checkpointer.save(1)
        extra["nested"][0].zero_()
        assert checkpointer.restore() == 1
    assert extra["nested"][0].device == device
    assert (extra["nested"][0] == 2).all()


def test_cuda_state_is_staged_in_pinned_memory_and_the_rng_comes_back(device, tmp_path):
    model = nn.Linear(4, 4, device=device)
    kept = model.weight.clone()
    with Checkpointer(tmp_path, {"model": model}) as checkpointer:
        checkpointer.save(1)
        drawn = nn.init.uniform_(model.weight).clone()
        parts = checkpointer._session._buffers._parts
        # The parts of the RNG hold nothing from the device.
        pinned = {parts[file][1]._buffer.is_pinned() for file in parts if file.startswith("model")}
        assert pinned == {device.type == "cuda"}
        assert checkpointer.restore() == 1
        assert torch.equal(model.weight, kept)
        assert torch.equal(nn.init.uniform_(model.weight), drawn)


def test_a_training_goes_on_where_there_is_no_gpu(device, tmp_path):
    torch.manual_seed(0)
    model, notes = nn.Linear(4, 4, device=device), {"batch": torch.rand(3, 4, device=device)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def step():
        model(notes["batch"]).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = {"model": model, "optimizer": optimizer, "notes": notes}
    with Checkpointer(tmp_path / "series", state) as checkpointer:
        checkpointer.save(1)
    step()

    command = [sys.executable, "-c", RESTORE, tmp_path / "series", tmp_path / "weight.pt"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert torch.allclose(torch.load(tmp_path / "weight.pt"), model.weight.cpu(), atol=1e-4)

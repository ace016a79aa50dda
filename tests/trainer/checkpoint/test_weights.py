"""Finding the model among what an unchanged script saved."""

import argparse
import sys

import numpy
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from helpers import commit_folder, flip_a_byte
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.trainer import load_model
from kfp_trainjob.trainer.checkpoint import weight_files
from messages import MISSING, SURPLUS, assert_line, refused

CODE = """
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width=3):
            super().__init__(nn.Linear(2, width), nn.BatchNorm1d(width))

    def tied():
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        net[1].weight = net[0].weight
        return net

    raise SystemExit("A script without a main guard trains when it is imported.")
"""


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def load(out, model="train:Net", **options):
    return load_model(commit_folder(out, out.with_name("stored"), CODE), model=model, **options)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."]
)
@pytest.mark.parametrize("layout", ["bare", "nested", "safetensors"])
def test_each_way_of_saving_loads(prefix, layout, net, out):
    state = {prefix + key: value for key, value in net.state_dict().items()}
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.rand(4, 2)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), out / "optimizer.pt")
    if layout == "safetensors":
        save_file(state, out / "Net.SafeTensors")
    else:
        extras = {
            "args": argparse.Namespace(lr=1),
            "best": numpy.float32(1),
            "step": torch.tensor(1),
        }
        nested = {"optimizer": optimizer.state_dict(), "state": {"model": state}, **extras}
        torch.save(state if layout == "bare" else nested, out / "last.pth")

    loaded = load(out)
    assert_same(loaded, net)
    assert not loaded.training
    assert "train" not in sys.modules


def test_it_asks_which_when_several_could_be_the_model(net, out):
    other = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    torch.save(other.state_dict(), out / "best.pt")
    torch.save({"model": other.state_dict(), "ema": net.state_dict()}, out / "last.pt")
    with refused(UsageError, "best.pt", "last.pt:model", "last.pt:ema", "weights="):
        load(out)
    with refused(UsageError, "last.pt:model", "last.pt:ema", "weights="):
        load(out, weights="last.pt")
    assert_same(load(out, weights="last.pt:ema"), net)
    assert_same(load(out, weights="best.pt"), other)


def test_loading_is_strict(net, out):
    state = {**net.state_dict(), "extra": torch.ones(1)}
    del state["0.bias"]
    torch.save(state, out / "model.pt")
    with refused(UsageError, "model.pt", "Net", "model_args=") as caught:
        load(out, model_args={"width": 4})
    for facts in ([MISSING, "0.bias"], [SURPLUS, "extra"], ["0.weight", "[3, 2]", "[4, 2]"]):
        assert_line(caught.value.evidence, *facts)


def test_a_pickle_is_never_run(out, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Trap()}, out / "model.pt")
    with refused(UsageError) as caught:
        load(out)
    assert_line(caught.value.evidence, "model.pt", "open")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pt", ".kfp-trainjob/code.tar.gz"])
def test_one_flipped_byte_is_refused(name, net, out, tmp_path):
    torch.save(net.state_dict(), out / "model.pt")
    uri = commit_folder(out, tmp_path / "stored", CODE)
    flip_a_byte(tmp_path / "stored" / name)
    with refused(IntegrityError, name, "SHA-256"):
        load_model(uri, model="train:Net")


def test_large_weights_are_sharded_and_come_back(net, out):
    weight_files.save(net, out, shard_bytes=30)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 1
    assert_same(load(out), net)


@pytest.mark.parametrize(
    "save", [weight_files.save, lambda net, out: save_model(net, out / "m.safetensors")]
)
def test_tied_weights_come_back(save, out):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    save(net, out)
    assert_same(load(out, model="train:tied"), net)


EXTRA = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.extra = {"temperature": 1.0}

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state
"""


@pytest.mark.parametrize("is_ours", [False, True])
def test_extra_state_that_is_no_tensor_loads(is_ours, out):
    extra = {
        "temperature": 2.5,
        "names": ("a", "b"),
        "scale": torch.tensor(3, dtype=torch.bfloat16),
    }
    state = {**nn.Linear(1, 1).state_dict(), "_extra_state": extra}
    weight_files.save(state, out) if is_ours else torch.save(state, out / "model.pt")
    stored = commit_folder(out, out.with_name("stored"), EXTRA)
    assert load_model(stored, model="train:Net").extra == extra

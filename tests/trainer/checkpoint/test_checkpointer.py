"""The Checkpointer in one process, as a plain script uses it."""

import argparse
import collections
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from helpers import ROOT, flip_a_byte
from kfp_trainjob import Error
from kfp_trainjob.contract.errors import IntegrityError, Superseded, UsageError
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.trainer import Checkpointer, load_model
from kfp_trainjob.trainer.checkpoint.tensors import state_codec
from messages import (
    ERROR,
    NOT_WARM_STARTED,
    SAVE_UNFINISHED,
    UPGRADE,
    WARNING,
    assert_line,
    lines_with,
    refused,
)


@pytest.fixture
def make():
    """Checkpointers hold this process's signals until they are closed."""
    made = []

    def make(*arguments, **options):
        made.append(Checkpointer(*arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each._session.release()


def training(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "noise": torch.Generator().manual_seed(seed),
        "notes": {"seen": [], "window": collections.deque([1], maxlen=2)},
        "draws": numpy.random.default_rng(seed),
    }


def advance(state, steps):
    for _ in range(steps):
        inputs = torch.rand(8, 4, generator=state["noise"]) + random.random() + numpy.random.rand()
        inputs *= state["draws"].random() * state["notes"]["window"].maxlen
        state["optimizer"].zero_grad()
        loss = state["model"](inputs).square().mean()
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["scheduler"].step()
        state["notes"]["seen"].append(loss.item())
    return (
        state["notes"]["seen"],
        state["scaler"].get_scale(),
        state["model"][1].running_mean.tolist(),
    )


def steps_in(uri):
    return [entry.step for entry in series.entries(open_store(uri))]


def save_steps(checkpointer, value, steps, scores=()):
    for step in steps:
        value.fill_(step)
        checkpointer.save(step, score=dict(scores).get(step))
    checkpointer.wait()


def test_a_training_goes_on_exactly_as_it_would_have(uri, make):
    state = training(0)
    checkpointer = make(uri, state)
    assert checkpointer.restore() is None
    advance(state, 3)
    checkpointer.save(step=3)
    expected = advance(state, 3)  # While the save is under way.
    checkpointer.wait()

    other = training(1)
    assert make(uri, other).restore() == 3
    assert advance(other, 3) == expected


def test_parts_are_safetensors_of_any_type_and_buffers_are_reused(make, tmp_path):
    kinds = [torch.bfloat16, torch.bool, torch.int8, torch.float64, torch.complex64]
    values = {str(kind): (torch.rand(3, 5) * 9).to(kind).T for kind in kinds}
    values |= {"empty": torch.zeros(0, 2), "scalar": torch.tensor(2)}
    checkpointer, addresses = make(tmp_path, {"values": values}), set()
    for step in (1, 2):
        checkpointer.save(step)
        addresses |= {
            part._buffer.data_ptr() for _, part in checkpointer._session._buffers._parts.values()
        }
    checkpointer.wait()

    restored = {"stale": 1}
    make(tmp_path, {"values": restored}).restore()
    torch.testing.assert_close(restored, values, rtol=0, atol=0)
    stored = load_file(next(tmp_path.glob("step-*2-g1/values.*")))
    assert torch.equal(stored["values/torch.bfloat16"], values["torch.bfloat16"])
    assert len(addresses) == 1


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    LEAVES | st.sets(st.integers(), max_size=1) | st.builds(collections.Counter, st.just("aab")),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.sampled_from(["tensor", "dict", "a/b"]), inner)
    ),
)


@given(VALUES)
def test_any_plain_value_comes_back_with_its_type(value):
    text = json.dumps(state_codec.encode(value, "x", None), allow_nan=False)
    assert repr(state_codec.decode(json.loads(text), None)) == repr(value)


def test_saves_come_by_steps_or_by_time_and_at_the_close(make, tmp_path):
    with make(tmp_path / "a", {"x": {}}, every=4, keep=9) as checkpointer:
        for step in range(1, 11):
            checkpointer.step(step)
    assert steps_in(tmp_path / "a") == [10, 8, 4]

    checkpointer = make(tmp_path / "b", {"x": {}}, every="0.5s")
    checkpointer.step(1)
    time.sleep(0.5)
    checkpointer.step(2)
    checkpointer.wait()
    assert steps_in(tmp_path / "b") == [2]


def test_damaged_ones_are_skipped_by_name_and_none_left_is_an_error(make, tmp_path, capsys):
    value = torch.zeros(999)
    save_steps(make(tmp_path, {"value": value}), value, [1, 2, 3])
    flip_a_byte(next(tmp_path.glob("step-*3-g1/value.*")))
    (tmp_path / "step-000000002-g1" / "manifest.json").unlink()

    assert (make(tmp_path, {"value": value}).restore(), value[0]) == (1, 1)
    log = capsys.readouterr().err
    assert_line(log, "step-000000003-g1", "value.rank-00000.part-0.safetensors", "SHA-256")
    assert_line(log, "step-000000002-g1", SAVE_UNFINISHED)

    next(tmp_path.glob("step-*1-g1/rank-*")).write_text("{}")
    value.fill_(7)
    with refused(IntegrityError, tmp_path, "2 checkpoints"):
        make(tmp_path, {"value": value}).restore()
    assert value[0] == 7


def test_a_copy_that_lacks_its_manifests_is_not_taken_for_a_fresh_start(make, tmp_path):
    value = torch.zeros(1)
    save_steps(make(tmp_path, {"value": value}), value, [1, 2])
    for path in tmp_path.glob("*/manifest.json"):
        path.unlink()
    with refused(IntegrityError, tmp_path):
        make(tmp_path, {"value": value}).restore()


def test_weights_that_diverged_displace_no_good_ones(make, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    checkpointer = make(tmp_path, {"model": model}, keep=1)
    checkpointer.save(1)
    model.weight.data.fill_(float("nan"))
    checkpointer.save(2)
    with refused(Error, "NaN", "step 2"):
        checkpointer.wait()
    assert steps_in(tmp_path) == [1]


def test_an_average_can_be_loaded_alone_and_is_warm_started_by_its_key(make, tmp_path, capsys):
    def models():
        return {
            "model": nn.Linear(1, 1),
            "ema": torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1)),
        }

    old, new = models(), models()
    with make(tmp_path / "old", old) as checkpointer:
        checkpointer.save(1)
    sizes = {"in_features": 1, "out_features": 1}
    alone = load_model(tmp_path / "old", model=nn.Linear, model_args=sizes, weights="ema")
    os.environ["KFP_TRAINJOB_WARM_START_DIR"] = str(tmp_path / "old")
    assert make(tmp_path / "new", {**new, "teacher": nn.Linear(1, 1)}).restore() is None
    assert alone.bias == new["ema"].module.bias == old["ema"].module.bias
    assert new["model"].bias == old["model"].bias
    assert_line(capsys.readouterr().err, "teacher", NOT_WARM_STARTED)


def test_a_newer_format_stops_the_resume_and_is_never_pruned(make, tmp_path):
    value = torch.zeros(1)
    checkpointer = make(tmp_path, {"value": value}, keep=2)
    save_steps(checkpointer, value, [1, 2])
    (tmp_path / "step-000000002-g1" / "manifest.json").write_text('{"format_version": 2}')
    with refused(UsageError, "version 2", UPGRADE):
        make(tmp_path, {"value": value}).restore()
    save_steps(make(tmp_path, {"value": value}, keep=1), value, [3, 4])
    assert steps_in(tmp_path) == [4, 2]


def test_another_training_is_neither_resumed_nor_pruned_by_accident(make, tmp_path):
    model = nn.Linear(2, 2)
    with make(tmp_path, {"model": model}, config=argparse.Namespace(lr=0.1)) as checkpointer:
        checkpointer.save(50)

    with refused(UsageError, "lr", 0.1, 0.2, "KFP_TRAINJOB_RESUME_CHANGED"):
        make(tmp_path, {"model": model}, config={"lr": 0.2}).restore()
    with refused(UsageError, "weight", "[2, 2]", "[2, 3]"):
        make(tmp_path, {"model": nn.Linear(3, 2)}).restore()
    with refused(UsageError, "step 50", "step 1", "restore()"):
        make(tmp_path, {"model": model}).save(1)
    os.environ["KFP_TRAINJOB_RESUME_CHANGED"] = "1"
    assert make(tmp_path, {"model": model}, config={"lr": 0.2}).restore() == 50


def test_a_stale_attempt_can_neither_commit_nor_prune(uri, make):
    value = torch.zeros(1)
    stale = make(uri, {"value": value}, keep=1)
    save_steps(stale, value, [1])
    make(uri, {"value": value}).restore()
    save_steps(stale, value, [2])  # A reader fences nobody.
    fresh = make(uri, {"value": value})
    fresh.restore()
    save_steps(fresh, value, [3])

    for step in (3, 9):
        with refused(Superseded, uri):
            save_steps(stale, value, [step])
    assert steps_in(uri) == [3, 2]
    assert (make(uri, {"value": value}).restore(), value[0]) == (3, 3)


def test_the_last_few_and_the_best_are_kept_and_so_are_files_of_others(uri, make):
    value, store = torch.zeros(1), open_store(uri)
    checkpointer = make(uri, {"value": value}, higher_is_better=False)
    save_steps(checkpointer, value, [1])
    store.write("step-000000001-g1/notes.txt", b"mine")
    save_steps(checkpointer, value, range(2, 9), {2: 0.5, 3: 0.2, 4: float("nan"), 5: 0.3})
    assert steps_in(uri) == [8, 7, 6, 3, 1]
    assert store.under("step-000000001-g1").walk() == ["notes.txt"]


def test_a_step_that_is_saved_again_replaces_nothing_and_wins(make, tmp_path):
    value = torch.zeros(1)
    checkpointer = make(tmp_path, {"value": value})
    for content in (1, 2):
        value.fill_(content)
        checkpointer.save(5)
    checkpointer.wait()
    value.zero_()
    assert (checkpointer.restore(), value[0], steps_in(tmp_path)) == (5, 2, [5, 5])


def test_a_save_does_not_wait_for_the_storage_and_its_failure_surfaces(make, tmp_path, monkeypatch):
    go = threading.Event()

    def publish(*_):
        go.wait()
        raise OSError("the disk is on fire")

    monkeypatch.setattr(commit_protocol, "publish", publish)
    checkpointer = make(tmp_path, {"value": torch.zeros(1)})
    checkpointer.save(1)
    checkpointer.step(2)
    go.set()
    checkpointer._session._thread.join()
    with pytest.raises(Exception, match="on fire"):
        checkpointer.step(3)
    assert steps_in(tmp_path) == []


@pytest.mark.process
@pytest.mark.parametrize(("limit", "status"), [(2**30, 0), (1000, 1)])
def test_exiting_waits_for_the_save_and_fails_if_it_does(limit, status, tmp_path):
    script = f"""if True:
        import resource, torch
        from kfp_trainjob.trainer import Checkpointer
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        Checkpointer("series", state={{"value": torch.zeros(9**7)}}).save(step=1)
    """
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert bool(lines_with(done.stderr, ERROR, "File too large")) == bool(status)
    assert steps_in(tmp_path / "series") == [1][status:]


def test_a_save_that_is_slower_than_the_grace_period_is_warned_of(make, tmp_path, capsys):
    os.environ["KFP_TRAINJOB_GRACE_SECONDS"] = "0"
    save_steps(make(tmp_path, {"x": {}}), torch.zeros(1), [1, 2])
    assert len(lines_with(capsys.readouterr().err, WARNING, "0 s")) == 1


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"state": {}}, ["state="]),
        ({"state": {"a/b": {}}}, ["state", "a/b"]),
        ({"state": {"epoch": 3}}, ["epoch", "int", "load_state_dict"]),
        (
            {"state": {"model": nn.Linear(1, 1).state_dict()}},
            ["state['model']", "state_dict()"],
        ),
        ({"state": {"x": {"f": print}}}, ["x/f", "builtin_function_or_method"]),
        ({"every": "often"}, ["every", "often", "10m"]),
        ({"keep": 0}, ["keep", 0, 1]),
        ({"uri": None}, ["Checkpointer", "s3://"]),
    ],
)
def test_bad_input(options, facts, make, tmp_path):
    with refused(UsageError, *facts):
        make(**{"uri": tmp_path, "state": {"x": {}}, **options}).step(1)


def test_loading_a_model_reads_no_optimiser(make, tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with make(tmp_path, {"model": torch.compile(model), "optimizer": optimizer}) as checkpointer:
        checkpointer.save(1)
    next(tmp_path.glob("*/optimizer.*")).unlink()
    sizes = {"in_features": 2, "out_features": 2}
    assert torch.equal(load_model(tmp_path, model=nn.Linear, model_args=sizes).bias, model.bias)


def test_the_golden_series_resumes(make, tmp_path):
    """Saved by 2 FSDP ranks."""
    shutil.copytree(ROOT / "tests/golden/series-v1", tmp_path / "series")
    model, notes = nn.Linear(2, 3), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=9)
    state = {"model": model, "optimizer": optimizer, "notes": notes}
    assert make(tmp_path / "series", state, config={"lr": 0.5}).restore() == 7
    assert model.weight.tolist() == [[-0.5, 0.5], [1.5, 2.5], [3.5, 4.5]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1, 1]
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert notes.pop("array").tolist() == [0, 1]
    assert notes == {"rank": 0, 2: (b"x", {1}, float("inf"), collections.Counter(a=1), torch.int8)}

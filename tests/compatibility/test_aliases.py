"""A stored alias and a stored record of retrainings keep their meaning, and can be added to."""

import json
import os

import pytest
from compatibility import samples
from compatibility.samples import close_to
from golden_samples import outputs

from kfp_trainjob.trainer import load_model

with_alias = pytest.mark.parametrize("name", samples.named("recipe"))


def _assert_alias_loads(sample, export):
    recorded = next(load for load in sample.expected["loads"] if load["uri"] == export)
    model = load_model("alias://production")
    assert outputs.of_model(model, sample.expected["probe"]) == close_to(recorded["values"])


@with_alias
@pytest.mark.parametrize("words", [["aliases"], ["history", "production"]], ids=lambda w: w[0])
def test_the_moves_are_listed_as_recorded(sample, words, command):
    rows, recorded = command("checkpoints", *words), sample.expected[words[0]]
    for row, old in zip(rows, map(sample.with_uri, recorded), strict=True):
        assert {column: row[column] for column in old} == old


@with_alias
def test_a_second_rollback_goes_one_move_further_back(sample, command):
    row = command("checkpoints", "rollback", "production")
    assert row["uri"] == sample.uri(sample.expected["rollback"])
    assert row["move"] == len(sample.expected["history"]) + 1
    _assert_alias_loads(sample, sample.expected["rollback"])


@with_alias
def test_pruning_keeps_all_that_the_moves_need(sample, command):
    command("checkpoints", "prune", "--keep", 1, "--older-than", "1s")
    for move in sample.expected["history"]:
        command("checkpoints", "rollback", "production", "--to", move["move"])
        _assert_alias_loads(sample, move["uri"])


@with_alias
@pytest.mark.parametrize(("gain", "winner"), [(-1e-6, -1), (1e-6, 0)], ids=["worse", "better"])
def test_a_new_model_must_beat_the_stored_score(sample, gain, winner, step, command):
    history = sample.expected["history"]
    scores = {history[-1]["metric"]: history[-1]["score"] + gain}
    rule = {"beat_current": True, "scored_on": "120 points"}
    step("promote", "reason", model=sample.uri(history[0]["uri"]), scores=scores, **rule)
    (row,) = command("checkpoints", "aliases")
    assert row["uri"] == sample.uri(history[winner]["uri"])


@pytest.mark.process
@pytest.mark.parametrize("name", samples.named("retrain"))
def test_a_retraining_starts_from_the_alias_and_prunes_the_recorded_runs(sample, command):
    """The second night's model was refused. A third night trains it again, and may promote it."""
    promoted, refused = sample.expected["nights"]
    os.chdir(sample.project)
    parameters = ["-p", f"data={sample.folder / 'inputs'}", "-p", "at_most=100", "-p", "keep=1"]
    night = command("run", "ring_pipelines.py:nightly", *parameters)
    assert night["promoted"]
    values = outputs.of_model(load_model(night["model"]), sample.expected["probe"])
    assert values == close_to(refused["values"])

    left = {row["uri"] for row in command("checkpoints", "verify") if row["state"] == "ok"}
    assert left >= set(map(sample.uri, promoted["results"]))
    assert left.isdisjoint(map(sample.uri, refused["results"]))
    records = sorted(sample.storage.glob("retrain/production/*"))
    assert [path.name for path in records] == ["run-000001.json", "run-000003.json"]
    old, new = (json.loads(path.read_text())["fingerprint"] for path in records)
    assert new["data"] == old["data"]

"""Aliases and the pruning of whole results, on every kind of storage."""

import json
import random
import shutil

from helpers import ROOT, commit_export, flip_a_byte
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import holds, promotion, retrain_history
from kfp_trainjob.storage.registry.aliases import Alias, Move
from kfp_trainjob.storage.registry.pruning import Pruner
from messages import assert_error, assert_line, refused, suggests


def move(storage, uri, score=1.0, name="production"):
    alias, export = Alias.named(open_store(storage), name), Committed.open(uri)
    proposed = Move(model=alias.target(export.reference), metric="s", scores={"s": score})
    return promotion.promote(
        alias, export, lambda last: proposed if last is None or score >= last.scores["s"] else None
    )


def prune_all(storage, **options):
    return list(Pruner(open_store(storage)).prune([], lambda item: bool(item.digest), **options))


def named(storage):
    return Committed.open(f"{storage}/aliases/production").store.uri


def test_ten_promotions_at_once_leave_the_best(uri):
    exports = [(commit_export(uri, str(score)), score) for score in range(10)]
    random.Random(0).shuffle(exports)
    parallel.each(lambda each: move(uri, *each), exports, threads=10)

    alias = Alias.named(open_store(uri), "production")
    scores = [alias.read(number).scores["s"] for number in alias.numbers()]
    assert named(uri) == f"{uri}/exports/export-9"
    assert scores == sorted(set(scores))
    assert open_store(uri).under("aliases/.marks").walk() == []


def test_each_rollback_goes_further_back_and_the_history_stays(tmp_path, call):
    storage = str(tmp_path / "kfp-trainjob-runs")
    exports = [commit_export(storage, name) for name in "abc"]
    for export in exports:
        move(storage, export)
    for expected in (exports[1], exports[0]):
        assert_line(call("checkpoints", "rollback", "production").out, "production", expected)
    log = call("checkpoints", "rollback", "production", status=2).err
    assert_error(log, f"kfp-trainjob checkpoints history {storage}/aliases/production")
    call("checkpoints", "rollback", f"{storage}/aliases/production", "--to", "3")

    history = json.loads(call("checkpoints", "history", "alias://Production", "--json").out)
    assert [row["uri"][-1] for row in history] == list("abcbac")
    assert [row["action"] for row in history] == ["promote"] * 3 + ["rollback"] * 3
    assert exports[2] in call("checkpoints", "aliases").out
    verified = call("checkpoints", "verify", "alias://production").out.split()
    assert verified == ["ok", exports[2], "ok", f"{storage}/checkpoints/train-c/final"]
    call("checkpoints", "pull", "alias://production", "copy")
    assert (tmp_path / "copy" / "model.onnx").read_text() == "c"
    log = call("checkpoints", "show", "alias://prodution", status=2).err
    assert_error(log, suggests("production"))


def test_an_alias_moves_with_its_storage(tmp_path):
    move(str(tmp_path / "a"), commit_export(tmp_path / "a", "x"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    weights = Committed.open(tmp_path / "b/aliases/production").with_weights()
    assert weights.store.uri == f"{tmp_path}/b/checkpoints/train-x/final"


def test_damage_is_never_promoted_or_followed(tmp_path):
    storage = str(tmp_path)
    good, bad = (commit_export(storage, name) for name in ("good", "bad"))
    move(storage, good)
    flip_a_byte(tmp_path / "exports/export-bad/model.onnx")
    with refused(IntegrityError, bad, "model.onnx", "SHA-256"):
        move(storage, bad)
    assert named(storage) == good
    flip_a_byte(tmp_path / "aliases/production/move-000001.json")
    with refused(IntegrityError, "move-000001.json"):
        named(storage)
    assert prune_all(storage) == []  # The move may name either export.


def test_pruning_spares_what_an_alias_names_with_all_that_it_was_made_from(uri):
    store = open_store(uri)
    parent = Committed.open(commit_export(uri, "parent")).with_weights().reference
    move(uri, commit_export(uri, "earlier"))
    move(uri, commit_export(uri, "current", parent))
    move(uri, commit_export(uri, "other"), name="staging")
    commit_export(uri, "unwanted")
    store.write("exports/export-unwanted/notes.txt", b"mine")

    planned = prune_all(uri, dry_run=True)
    assert prune_all(uri) == planned
    assert [each.removeprefix(uri) for each in planned] == [
        "/exports/export-parent",
        "/exports/export-unwanted",
        "/checkpoints/train-unwanted/final",
    ]
    assert [name for name in store.walk() if "unwanted" in name] == [
        "exports/export-unwanted/notes.txt"
    ]
    promotion.rollback(Alias.named(store, "production"))
    assert Committed.open(named(uri)).with_weights().store.uri.endswith("train-earlier/final")


def test_pruning_and_promoting_one_export_at_once_never_leaves_an_alias_to_nothing(tmp_path):
    for turn in range(40):
        storage = str(tmp_path / str(turn))
        export = Committed.open(commit_export(storage, "x"))

        def act(which, storage=storage, export=export):
            if which == "prune":
                return prune_all(storage)
            try:
                return move(storage, export.store.uri)
            except UsageError:
                return None

        order = ["prune", "promote"][:: (-1) ** turn]
        done = dict(zip(order, parallel.each(act, order, threads=2), strict=True))
        assert bool(done["prune"]) != bool(done["promote"])
        if done["promote"]:
            Committed.open(named(storage)).with_weights().verify(tmp_path)
    export = Committed.open(commit_export(tmp_path, "held"))
    with holds.held(open_store(tmp_path), export.store.uri):
        assert prune_all(tmp_path) == []


def test_the_command_prunes_results_by_age_only_when_asked(tmp_path, call):
    storage = str(tmp_path / "kfp-trainjob-runs")
    old = commit_export(storage, "old")
    move(storage, commit_export(storage, "named"))
    commit_export(storage, "new", created="2999-01-01T00:00:00+00:00")
    assert call("checkpoints", "prune", "--json").out == "[]\n"
    log = call("checkpoints", "prune", old, "--older-than", "30d", status=2).err
    assert_error(log, old, "--older-than")
    removed = json.loads(call("checkpoints", "prune", "--older-than", "30d", "--json").out)
    assert removed == [old, f"{storage}/checkpoints/train-old/final"]


def test_the_golden_alias_and_record_of_runs_open():
    storage = open_store(ROOT / "tests/golden/storage-v1")
    alias = Alias.named(storage, "production")
    assert [alias.read(n).action for n in alias.numbers()] == ["promote", "promote", "rollback"]
    assert named(storage.uri) == f"{storage.uri}/exports/export-a"
    assert retrain_history.ledger_of(storage, "production").last().fingerprint.keys() == {
        "code",
        "data",
        "parameters",
    }

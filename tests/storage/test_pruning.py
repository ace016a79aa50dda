"""What every pruner keeps, and what `checkpoints` does with what failed runs left."""

import json
import os
import shutil
import time

import pytest
import torch

from helpers import commit_export, flip_a_byte, move_alias, write
from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import IntegrityError, StorageError
from kfp_trainjob.contract.manifest_details import Details, Provenance, Source
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import holds, prune_lock
from kfp_trainjob.storage.registry.aliases import Alias
from kfp_trainjob.storage.registry.pruning import Pruner
from kfp_trainjob.trainer import Checkpointer, load_model
from messages import WARNING, assert_error, assert_line, refused

OLD = "2020-01-01T00:00:00+00:00"


def put(uri, kind="checkpoint", created=OLD, parent=None, source=None):
    store = open_store(uri)
    files = commit_protocol.publish(store, {"rank-00000.json": memoryview(store.uri.encode())})
    source = source and Source(uri=source.store.uri, digest=source.manifest.digest)
    made = Provenance(parent=parent and parent.reference)
    manifest = checkpoint_manifest.Manifest(
        kind, files, Details(created=created, provenance=made, source=source)
    )
    commit_protocol.commit(store, manifest)
    return Committed(store, manifest)


def saves(storage, job="train-1", count=3):
    return [put(f"{storage}/checkpoints/{job}/steps/step-{n:09}-g1") for n in range(1, count + 1)]


def steps(uri):
    return sorted(entry.step for entry in series.entries(open_store(uri)))


def age(folder, seconds=86400):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture
def prune(call):
    return lambda *words: json.loads(call("checkpoints", "prune", *words, "--json").out)


def test_a_running_job_keeps_the_save_that_an_export_came_from(uri):
    own = f"{uri}/checkpoints/train-a/steps"
    with Checkpointer(own, {"value": torch.zeros(1)}, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        export = put(f"{uri}/exports/export-a", "export", source=Committed.open(own))
        move_alias(Alias.named(open_store(uri), "production"), export.store.uri)
        for step in range(2, 6):
            checkpointer.save(step)
    assert steps(own) == [1, 5]
    assert Committed.open(f"{uri}/aliases/production").with_weights().store.uri.endswith("1-g1")


def test_a_running_job_keeps_a_save_for_as_long_as_a_step_uses_it(tmp_path):
    own = f"{tmp_path}/checkpoints/train-a/steps"
    with Checkpointer(own, {"value": torch.zeros(1)}, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        with holds.opened(open_store(tmp_path), own):
            checkpointer.save(2)
            checkpointer.wait()
            assert steps(own) == [1, 2]
        checkpointer.save(3)
    assert steps(own) == [3]


def test_a_plain_script_keeps_a_save_that_was_exported_to_a_storage(tmp_path, prune):
    with Checkpointer(tmp_path / "own", {"value": torch.zeros(1)}, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        holds.pin(open_store(tmp_path / "storage"), Committed.open(tmp_path / "own"), "an export")
        checkpointer.save(2)
        checkpointer.save(3)
    assert (prune(tmp_path / "own", "--keep", 1), steps(tmp_path / "own")) == ([], [1, 3])


def test_the_save_that_another_job_started_from_stays(tmp_path, prune):
    first, second, _ = saves(tmp_path)
    put(f"{tmp_path}/checkpoints/train-2/final", created=checkpoint_manifest.now(), parent=first)
    assert prune(tmp_path, "--keep", 1) == [second.store.uri]


def test_the_warm_start_of_an_unfinished_job_stays_though_its_alias_moves_on(tmp_path, prune):
    uri = str(tmp_path)
    alias, job = Alias.named(open_store(uri), "a"), open_store(f"{uri}/checkpoints/train-queued")
    move_alias(alias, commit_export(uri, "start"))
    start = holds.warm_start_of(job, alias.store.uri).store.uri
    for number in range(12):
        move_alias(alias, commit_export(uri, str(number)))

    assert f"{uri}/exports/export-start" in prune(uri, "--older-than", "1d")
    assert holds.warm_start_of(job, alias.store.uri).store.uri == start
    assert start == f"{uri}/checkpoints/train-start/final"


def test_a_chain_of_warm_starts_is_kept_one_link_back(tmp_path, prune):
    made = [None]
    for number, created in enumerate([OLD, OLD, checkpoint_manifest.now()]):
        made.append(
            put(f"{tmp_path}/checkpoints/train-{number}/final", "checkpoint", created, made[-1])
        )
    assert prune(tmp_path, "--older-than", "1d") == [made[1].store.uri]
    assert prune(tmp_path, "--older-than", "1d") == []


def test_a_job_goes_whole_and_only_once_none_of_its_saves_is_needed(tmp_path, prune):
    first, *_ = saves(tmp_path)
    final = put(f"{tmp_path}/checkpoints/train-1/final")
    export = put(f"{tmp_path}/exports/export-1", "export", checkpoint_manifest.now(), source=first)
    assert prune(tmp_path, "--older-than", "1d") == []
    export.store.clear("")
    assert prune(tmp_path, "--older-than", "1d") == [final.store.uri]
    assert os.listdir(tmp_path / "checkpoints") == []


@pytest.mark.parametrize("harm", ["cut", "newer", "removed"])
def test_what_an_unreadable_export_may_need_stays(harm, tmp_path, call):
    export = commit_export(tmp_path, "a")
    move_alias(Alias.named(open_store(tmp_path), "production"), export)
    manifest = tmp_path / "exports/export-a/manifest.json"
    content = {"cut": manifest.read_bytes()[:100], "newer": b'{"format_version": 9}'}.get(harm)
    manifest.write_bytes(content) if content else manifest.unlink()
    age(tmp_path)
    before = open_store(tmp_path).walk()

    printed = call("checkpoints", "prune", tmp_path, "--older-than", "1h", "--unfinished")
    assert open_store(tmp_path).walk() == before
    assert_line(printed.err, WARNING, export)


def test_an_unreadable_export_does_not_keep_what_was_saved_after_it(tmp_path):
    write(tmp_path, "exports/export-a/manifest.json", "{")
    age(tmp_path)
    own = f"{tmp_path}/checkpoints/train-a/steps"
    with Checkpointer(own, {"value": torch.zeros(1)}, keep=1) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step)
    assert steps(own) == [3]


def test_the_mark_of_a_killed_step_expires(tmp_path, prune, monkeypatch):
    final = put(f"{tmp_path}/checkpoints/train-1/final")
    with holds.held(open_store(tmp_path), final.store.uri):
        shutil.copytree(tmp_path / "aliases", tmp_path / "left")
    shutil.copytree(tmp_path / "left", tmp_path / "aliases", dirs_exist_ok=True)
    assert prune(tmp_path, "--older-than", "1d") == []
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + prune_lock.LIFE_SECONDS + 1)
    assert prune(tmp_path, "--older-than", "1d") == [final.store.uri]
    assert os.listdir(tmp_path / "aliases/.marks") == []


def test_a_pruner_that_was_frozen_past_its_mark_deletes_nothing_more(tmp_path, monkeypatch):
    final, now, late = put(f"{tmp_path}/checkpoints/train-1/final"), time.time, [0]
    monkeypatch.setattr(time, "time", lambda: now() + late[0])

    def is_expendable(_):
        late[0] = prune_lock.LIFE_SECONDS * bool(open_store(tmp_path).children("aliases/.marks"))
        return True

    with refused(StorageError):
        list(Pruner(open_store(tmp_path)).prune([], is_expendable))
    assert commit_protocol.read_manifest(final.store)


def test_list_and_prune_see_what_failed_and_killed_runs_left(tmp_path, call, prune):
    write(tmp_path, "checkpoints/train-failed/work/node-0/manifest.json", "12345")
    write(tmp_path, "exports/export-killed/model.onnx", "123")
    write(tmp_path, "checkpoints/train-done/work/node-0/model.pt", "1")
    put(f"{tmp_path}/checkpoints/train-done/final", created="2999-01-01T00:00:00+00:00")
    rows = json.loads(call("checkpoints", "list", tmp_path, "--json").out)
    left = {r["uri"]: (r["kind"], r["size"]) for r in rows if r["state"] != "committed"}
    work, job, export = (
        f"{tmp_path}/{name}"
        for name in (
            "checkpoints/train-done/work",
            "checkpoints/train-failed",
            "exports/export-killed",
        )
    )
    assert left == {work: ("work", 1), job: ("job", 5), export: ("export", 3)}

    assert prune(tmp_path, "--older-than", "1s", "--unfinished") == [work]  # The others may run.
    age(tmp_path)
    assert_line(
        call("checkpoints", "prune", tmp_path, "--older-than", "1h").err, job, "--unfinished"
    )
    assert prune(tmp_path, "--older-than", "2d", "--unfinished") == []
    assert prune(tmp_path, "--older-than", "1h", "--unfinished") == [export, job]
    assert [name.split("/")[1] for name in open_store(tmp_path).walk()] == ["train-done"] * 2


def test_a_row_that_cannot_be_read_does_not_end_the_listing(tmp_path, call):
    for name in "abc":
        put(f"{tmp_path}/checkpoints/train-{name}/final")
    os.truncate(
        tmp_path / "checkpoints/train-b/final/manifest.json",
        checkpoint_manifest.MAX_MANIFEST_BYTES + 1,
    )
    rows = json.loads(call("checkpoints", "list", tmp_path, "--json").out)
    assert [row["state"] for row in rows] == ["committed", "unreadable", "committed"]


@pytest.mark.parametrize("where", ["alias://production", "kfp-trainjob-runs"])
@pytest.mark.parametrize("harm", [flip_a_byte, lambda path: shutil.rmtree(path.parent)])
def test_verifying_an_alias_checks_the_checkpoint_that_it_loads(where, harm, tmp_path, call):
    storage = tmp_path / "kfp-trainjob-runs"
    move_alias(Alias.named(open_store(storage), "production"), commit_export(storage, "a"))
    call("checkpoints", "verify", where)
    harm(storage / "checkpoints/train-a/final/model.safetensors")
    printed = call("checkpoints", "verify", where, status=1)
    assert_line(printed.out, "damaged", storage / "checkpoints/train-a/final")


@pytest.mark.parametrize("file", ["manifest.json", "model.rank-00000.part-0.safetensors"])
def test_a_damaged_newest_save_names_the_newest_good_one(file, tmp_path, call):
    with Checkpointer(tmp_path / "own", {"model": torch.nn.Linear(2, 2)}) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step)
    for step in (2, 3):
        flip_a_byte(tmp_path / f"own/step-00000000{step}-g1" / file)
    good = tmp_path / "own/step-000000001-g1"
    assert_error(call("checkpoints", "pull", "own", "copy", status=1).err, good)
    with refused(IntegrityError, good):
        load_model(
            tmp_path / "own",
            model="torch.nn:Linear",
            model_args={"in_features": 2, "out_features": 2},
        )

"""NFS between machines, file systems without links or renames, and S3 without conditions."""

import contextlib
import errno
import itertools
import os
import random
import threading
from types import SimpleNamespace

import boto3
import pytest
import torch

from helpers import commit_export
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends import election, s3_transfer
from kfp_trainjob.storage.backends.base import check_writable, open_store
from kfp_trainjob.storage.backends.folder import FolderStore
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import promotion
from kfp_trainjob.storage.registry.aliases import Alias, Move
from kfp_trainjob.trainer import Checkpointer
from kfp_trainjob.trainer.runtime import warm_start
from messages import names, refused
from testbed import nfs
from testbed.s3proxy import S3Proxy


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    return open_store(tmp_path / "volume")


@pytest.fixture
def machine(volume, tmp_path):
    return lambda name: nfs.client(volume.uri, tmp_path / name)


def test_the_stand_in_remembers_misses_and_has_stale_handles(volume, machine):
    path = volume.local_path("a")
    with machine("one"):
        assert not path.exists()
    path.write_text("1")
    with machine("one"):
        assert not path.exists()
        os.listdir(path.parent)
        assert path.read_text() == "1"
    volume.write("a", b"2")
    with machine("one"):
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            path.read_text()
        assert path.read_text() == "2"


def test_a_folder_that_another_machine_makes_right_after_the_miss(volume, machine, monkeypatch):
    remember, mkdir = nfs._Client._set, os.mkdir

    def and_make_it(client, kind, path, value):
        remember(client, kind, path, value)
        if kind == "missing" and path.endswith("/step"):
            mkdir(path)

    monkeypatch.setattr(nfs._Client, "_set", and_make_it)
    with machine("one"):
        volume.write("step/part", b"1")
    assert volume.read("step/part", 9) == b"1"


@pytest.mark.parametrize(
    "look",
    [
        lambda store: store.read("a/b/c", 9),
        lambda store: store.read_into("a/b/c", memoryview(bytearray(1))),
        lambda store: store.fetch("a/b/c", None),
        lambda store: store.children("a/b"),
    ],
)
def test_a_name_that_was_missing_is_seen_once_another_machine_writes_it(look, volume, machine):
    with machine("one"):
        assert not look(volume)
    with machine("two"):
        volume.write("a/b/c", b"1")
    with machine("one"):
        assert look(volume)


def test_a_folder_that_another_machine_has_made_can_be_written_to(volume, machine):
    with machine("one"):
        volume.read("a/b/c", 9)
    volume.write("a/b/c", b"1")
    with machine("one"):
        volume.write("a/b/d", b"2")
        assert volume.under("a").walk() == ["b/c", "b/d"]


def test_a_stale_handle_is_no_error(volume, machine):
    for content in (b"1", b"2", None):
        with machine("two"):
            volume.write("note", content) if content else volume.delete("note")
        with machine("one"):
            assert volume.read("note", 9) == content


def test_a_warm_started_job_s_second_machine_sees_the_first_save(volume, machine):
    job = volume.under("checkpoints/train-a")
    with machine("two"), pytest.raises(UsageError):
        Committed.open(f"{job.uri}/steps")
    with machine("one"), Checkpointer(f"{job.uri}/steps", {"value": torch.ones(1)}) as first:
        first.save(7)
    with machine("two"):
        assert job.read("steps/claims/000001", 99)
        assert warm_start.newest_save(job).step == 7


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_volume_without_renames_is_not_blamed_on_rights(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", fail_with(errno.ENOSYS))
    with refused(UsageError, "rename", "s3://") as caught:
        check_writable(str(tmp_path))
    assert not names(caught.value, "user")


def test_without_links_a_record_is_never_seen_before_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    seen, real = [], type(tmp_path).open

    def watching(path, *more, **options):
        file = real(path, *more, **options)
        with contextlib.suppress(FileNotFoundError), open(tmp_path / "record", "rb") as record:
            seen.append(record.read())
        return file

    monkeypatch.setattr(type(tmp_path), "open", watching)
    assert open_store(tmp_path).create("record", b"whole")
    assert (set(seen), os.listdir(tmp_path)) == ({b"whole"}, ["record"])


class Killed(BaseException):
    pass


class Turns:
    """Lets one thread make one call at a time, in a seeded order, and kills some for good."""

    def __init__(self, seed, threads):
        self._rng, self._left, self._dead = random.Random(seed), threads, set()
        self._waiting, self._chosen, self._changed = set(), None, threading.Condition()

    def _choose(self):
        if self._waiting and len(self._waiting) == self._left:
            self._chosen = self._rng.choice(sorted(self._waiting))
            self._changed.notify_all()

    def take(self, number):
        with self._changed:
            self._waiting.add(number)
            self._choose()
            self._changed.wait_for(lambda: self._chosen == number)
            self._waiting.remove(number)
            self._chosen = None
            if number in self._dead or self._rng.random() < 0.03:
                self._dead.add(number)
                raise Killed

    def leave(self):
        with self._changed:
            self._left -= 1
            self._choose()


def test_without_any_atomic_create_one_writer_wins_in_every_interleaving(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    now = [0.0]
    clock = SimpleNamespace(
        monotonic=lambda: now[0], sleep=lambda s: now.__setitem__(0, now[0] + 9 * s)
    )
    monkeypatch.setattr(election, "time", clock)
    local, written = threading.local(), []

    def in_turn(real):
        def call(store, name="", *more):
            if hasattr(local, "turn"):
                local.turn()
            result = real(store, name, *more)
            if (real.__name__, name) == ("write", "record"):
                written.append(more[0])
            return result

        return call

    for name in ("read", "write", "children", "delete"):
        monkeypatch.setattr(FolderStore, name, in_turn(getattr(FolderStore, name)))
    for seed in range(40):
        turns, store = Turns(seed, 3), open_store(tmp_path / str(seed))
        written.clear()

        def contend(number, turns=turns, store=store):
            local.turn = lambda: turns.take(number)
            try:
                return store.create("record", b"%d" % number)
            except Killed:
                return None
            finally:
                del local.turn
                turns.leave()

        wins = parallel.each(contend, range(3), threads=3)
        store.create("record", b"late")  # The killed ones keep nobody out.
        (value,) = written
        assert wins == [won if won is None else value == b"%d" % n for n, won in enumerate(wins)]


def test_on_s3_that_ignores_if_none_match_each_move_has_one_winner(minio):
    with contextlib.closing(S3Proxy(minio)) as proxy:
        proxy.dropped_headers = ("if-none-match",)
        os.environ.update(minio.env, AWS_ENDPOINT_URL=proxy.endpoint)
        storage = open_store(minio.new_uri())
        assert [storage.create("claim", content) for content in (b"a", b"b")] == [True, False]
        alias, exports = (
            Alias.named(storage, "a"),
            [commit_export(storage.uri, str(n)) for n in range(4)],
        )
        together = threading.Barrier(4)

        def promote(uri):
            export, calls = Committed.open(uri), itertools.count()

            def judge(_):
                if next(calls) == 0:  # All of them have seen the same last move.
                    together.wait()
                return Move(model=alias.target(export.reference))

            return promotion.promote(alias, export, judge)

        made = parallel.each(promote, exports, threads=4)
        assert sorted(made, key=lambda move: move.number) == list(map(alias.read, range(1, 5)))


def test_parts_carry_a_checksum_only_if_their_upload_declares_it(minio):
    os.environ.update(minio.env)
    store, calls = open_store(minio.new_uri()), []
    # As for AWS, where boto3's default is to add checksums.
    store._connection.client = store._client = client = boto3.client("s3", region_name="us-east-1")
    client.meta.events.register("before-send.s3", lambda request, **_: calls.append(request))
    content = os.urandom(2**20) * (s3_transfer.PART_BYTES // 2**20 + 1)
    store.write("large", content)

    (start,) = (call for call in calls if call.url.endswith("?uploads"))
    parts = [call for call in calls if "partNumber" in call.url]
    declared = start.headers.get("x-amz-checksum-algorithm")
    assert [part.headers.get("x-amz-sdk-checksum-algorithm") for part in parts] == [declared] * 2
    assert store.read("large", len(content)) == content

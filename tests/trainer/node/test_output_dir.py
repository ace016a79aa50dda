"""A node's output folder from one attempt to the next."""

import os
import tempfile
import threading
from pathlib import Path

import pytest

from helpers import ROOT, write
from kfp_trainjob.contract.errors import Superseded, UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.checkpoints.mirror import Mirror
from kfp_trainjob.trainer.node.output.commit_output import OutputCommit
from messages import refused
from testbed.servers import until


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def attempt(tmp_path):
    os.environ.update(PET_NNODES="1", PET_NPROC_PER_NODE="1")
    outputs = []

    def attempt(uri, command="true"):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        committer = OutputCommit(JobSpec(str(uri), command=[command]), None, 0, 1)
        outputs.append(committer.begin(scratch))
        return committer, outputs[-1]

    yield attempt
    for output in outputs:
        output.close(finished=True)


def test_a_stale_attempt_cannot_commit_before_the_new_one_or_after_it(uri, attempt):
    (stale, old), (fresh, new) = attempt(uri), attempt(uri)
    write(old.path, "model", "stale")
    with refused(Superseded, uri):
        stale.finish(None)
    write(new.path, "model", "fresh!")
    fresh.finish(None)
    write(old.path, "model", "stale")
    with refused(Superseded):
        stale.finish(None)
    assert Committed.open(f"{uri}/final").store.read("model", 9) == b"fresh!"


def test_the_next_attempt_waits_for_one_that_is_still_saving(minio, attempt):
    os.environ.update(minio.env)
    uri = minio.new_uri()
    _, old = attempt(uri)
    old.announce_stop()
    until(lambda: [key for key in minio.keys(uri) if key.endswith("stopping")])
    saving = threading.Timer(1, lambda: (write(old.path, "a/late", "1"), old.close(finished=False)))
    saving.start()
    assert contents(attempt(uri)[1].path) == {"a/late": "1"}


def test_a_copy_keeps_the_old_file_until_its_successor_is_closed(tmp_path):
    folder, store = tmp_path / "output", open_store(tmp_path / "copy")
    mirror = Mirror(folder, store)

    def copied(name):
        Mirror(tmp_path / name, store).restore()
        return contents(tmp_path / name)

    first = write(folder, "epoch-1", "one")
    changed = first.stat().st_mtime_ns
    mirror.sync(0.01)
    with (folder / "epoch-2").open("w", buffering=1) as file:
        file.write("half\n")
        first.unlink()
        mirror.sync(0.01)
        assert copied("a") == {"epoch-1": "one"}
    assert (tmp_path / "a/epoch-1").stat().st_mtime_ns == changed
    mirror.sync(0.01)
    assert copied("b") == {"epoch-2": "half\n"}
    assert len(store.walk()) == 2


def test_the_golden_work_folder_is_continued(minio, attempt):
    os.environ.update(minio.env)
    golden, store = open_store(ROOT / "tests/golden/work-v1"), open_store(minio.new_uri())
    for name in golden.walk():
        store.write(f"work/{name}", golden.read(name, 2**20))
    with refused(UsageError, "command", '["true"]', '["false"]'):
        attempt(store.uri, "false")
    assert contents(attempt(store.uri)[1].path) == {"logs/epoch.txt": "3"}

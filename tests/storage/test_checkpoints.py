"""The same promises on a folder, on a mounted claim, on MinIO and on SeaweedFS."""

import os
import random

import pytest

from helpers import commit_folder, write
from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import IntegrityError, StorageError, UsageError
from kfp_trainjob.storage.backends.base import check_writable, open_store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from messages import BAD_DIGEST, FREE_SPACE, MISSING, refused

BIG = random.Random(0).randbytes(17 * 2**20)  # Large enough for a multipart upload.


@pytest.fixture
def files(tmp_path):
    write(tmp_path, "out/sub dir/é+%.txt", "text")
    write(tmp_path, "out/empty", "")
    (tmp_path / "out" / "weights").write_bytes(BIG)
    return tmp_path / "out"


def read_all(uri, scratch):
    source = Committed.open(uri)
    return {k: v.read_bytes() for k, v in source.fetch(source.manifest.files, scratch).items()}


def test_what_was_committed_comes_back(uri, files, tmp_path):
    check_writable(uri)
    commit_folder(files, uri)
    assert read_all(f"{uri}/", tmp_path) == {
        "sub dir/é+%.txt": b"text",
        "empty": b"",
        "weights": BIG,
    }


def test_files_without_a_manifest_are_no_checkpoint(uri, files):
    commit_protocol.publish(open_store(uri), {"weights": files / "weights"})
    with refused(UsageError, uri, "manifest.json"):
        Committed.open(uri)


@pytest.mark.parametrize(
    ("name", "damage", "facts"),
    [
        ("weights", lambda data: b"\0" + data[1:], ["weights", "SHA-256"]),
        ("weights", lambda data: data[:-1], ["weights", "17,825,791", "17,825,792"]),
        ("weights", None, ["weights", MISSING]),
        (
            "manifest.json",
            lambda data: data.replace(b"train.py", b"other.py"),
            ["manifest", BAD_DIGEST],
        ),
        ("manifest.json", lambda data: data[:50], ["manifest", "JSON"]),
    ],
)
def test_damage_is_found_on_load(uri, files, name, damage, facts, tmp_path):
    store = open_store(commit_folder(files, uri))
    if damage:
        store.write(name, damage(store.read(name, 2**30)))
    else:
        store.delete(name)
    with refused(IntegrityError, uri, *facts):
        read_all(uri, tmp_path)


def test_clearing_a_folder_spares_its_neighbours_and_reads_have_a_limit(uri):
    store = open_store(uri)
    for name in ("work/a/b", "work-2/a"):
        store.write(name, b"12")
    store.clear("work")
    store.clear("never")
    assert (store.read("work/a/b", 2), store.read("work-2/a", 2)) == (None, b"12")
    with refused(StorageError, "work-2/a", "1 bytes"):
        store.read("work-2/a", 1)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.write("manifest.json", b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with refused(StorageError, "manifest.json", "No space left on device", FREE_SPACE):
        store.write("manifest.json", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "manifest.json": b"old"
    }


def test_wrong_credentials_are_explained_and_not_shown(minio):
    os.environ.update(minio.env, AWS_SECRET_ACCESS_KEY="hunter2")
    with refused(UsageError, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") as caught:
        check_writable(minio.new_uri())
    assert "hunter2" not in str(caught.value)


def test_a_secret_without_keys_is_named():
    os.environ[env.S3_SECRET] = "team-s3"
    with refused(StorageError, "team-s3", "accesskey", "secretkey"):
        open_store("s3://models/x")

import os

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage import fingerprint
from kfp_trainjob.storage.backends.base import open_store
from messages import refused


def test_names_and_contents_count_and_times_and_litter_do_not(uri):
    store, seen = open_store(uri), []

    def changes(name, content):
        store.delete(name) if content is None else store.write(name, content)
        seen.append(fingerprint.compute([uris.parse(f"{uri}/data")]).digest)
        return len(seen) == 1 or seen[-1] != seen[-2]

    with refused(UsageError, f"{uri}/data"):
        fingerprint.compute([uris.parse(f"{uri}/data")])
    assert changes("data/a/1.csv", b"one")
    assert not changes("data/a/1.csv", b"one")
    assert changes("data/a/1.csv", b"two")
    assert changes("data/b/1.csv", b"two")
    assert changes("data/a/1.csv", None)
    for litter in (
        "data/.DS_Store",
        "data/b/Thumbs.db",
        "data/.ipynb_checkpoints/1.csv",
        "data2/x",
    ):
        assert not changes(litter, b"x")
    assert fingerprint.compute([uris.parse(f"{uri}/data/b/1.csv")]).size == 3


def test_links_are_followed_once(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "file").write_text("1")
    (tmp_path / "data").mkdir()
    os.symlink(tmp_path / "real", tmp_path / "data" / "linked")
    os.symlink(tmp_path / "data", tmp_path / "data" / "loop")
    assert fingerprint.compute([uris.parse(tmp_path / "data")]).files == 1

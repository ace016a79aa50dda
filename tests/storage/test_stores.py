"""What a store promises beyond reading and writing, and what S3 needs to keep those promises."""

import contextlib
import mmap
import os
import ssl
import stat

import pytest

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends import s3_client, s3_transfer
from kfp_trainjob.storage.backends.base import open_store
from messages import refused
from testbed import controlplane
from testbed.s3proxy import S3Proxy
from testbed.servers import ACCESS_KEY, SECRET_KEY
from testbed.web import HANG_UP

LARGE = bytes(s3_transfer.PART_BYTES + 1)


def test_of_several_that_create_one_file_one_wins(uri):
    store = open_store(uri)
    wins = parallel.each(lambda number: store.create("claim", b"%d" % number), range(8), threads=8)
    assert wins.count(True) == 1
    assert store.read("claim", 9) == b"%d" % wins.index(True)


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_a_gate_stops_every_change(uri, content):
    def gate():
        raise StorageError("closed")

    store = open_store(uri)
    store.write("a/file", b"old")
    gated = store.under("a", gate)
    for change in (lambda: gated.write("file", content), lambda: gated.delete("file")):
        with pytest.raises(StorageError, match="closed"):
            change()
    assert (store.walk(), store.read("a/file", 9)) == (["a/file"], b"old")


def test_a_listing_goes_past_one_page(minio):
    os.environ.update(minio.env)
    store, names = open_store(minio.new_uri()), [f"{number:04}/" for number in range(1003)]
    parallel.each(lambda name: store.write(f"{name}f", b""), names, threads=8)
    assert store.children() == names


@pytest.mark.parametrize("kind", ["minio", "seaweedfs"])
def test_an_upload_that_was_killed_is_aborted_with_its_marker(kind, request, monkeypatch):
    server = request.getfixturevalue(kind)
    os.environ.update(server.env)
    store = open_store(server.new_uri())
    key = store.uri.removeprefix("s3://models/") + "/big"

    def uploads():
        return server.client.list_multipart_uploads(Bucket="models", Prefix=key).get("Uploads", [])

    with monkeypatch.context() as patch:
        for name in ("complete_multipart_upload", "abort_multipart_upload"):
            patch.setattr(store._client, name, lambda **_: os.close(-1))
        with pytest.raises(StorageError):
            store.write("big", LARGE)
    (marker,) = store.walk()
    assert len(uploads()) == 1
    store.delete(marker)
    assert (uploads(), store.walk()) == ([], [])


def test_an_outage_that_lasts_is_an_error_and_not_a_missing_file(minio, monkeypatch):
    monkeypatch.setattr(s3_client, "RETRY_SECONDS_LATER", 0.3)
    with contextlib.closing(S3Proxy(minio)) as proxy:
        os.environ.update(minio.env, AWS_ENDPOINT_URL=proxy.endpoint)
        proxy.spoil = lambda *_: 503
        with pytest.raises(StorageError, match="SlowDown"):
            open_store(minio.new_uri()).read("file", 9)
        assert len(proxy.requests) > 2


def test_a_server_that_has_answered_any_store_is_waited_for(minio, monkeypatch):
    monkeypatch.setattr(s3_client, "RETRY_SECONDS_AT_FIRST", 0)
    with contextlib.closing(S3Proxy(minio)) as proxy:
        os.environ.update(minio.env, AWS_ENDPOINT_URL=proxy.endpoint)
        uri, faults = minio.new_uri(), [HANG_UP] * 2
        open_store(uri).write("before the training", b"x")
        proxy.spoil = lambda *_: faults.pop() if faults else None
        assert open_store(uri).read("before the training", 9) == b"x"


def test_open_data_hubs_secret_with_its_own_ca(minio, tmp_path):
    certificate, key = controlplane.self_signed(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with contextlib.closing(S3Proxy(minio, context)) as proxy:
        secret = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}\n",
            "AWS_S3_ENDPOINT": proxy.endpoint.removeprefix("https://"),
            "AWS_DEFAULT_REGION": "",
        }
        os.environ.update({env.S3_SECRET_KEYS[name]: value for name, value in secret.items()})
        with refused(StorageError, "ca.crt", "AWS_CA_BUNDLE"):
            open_store(minio.new_uri()).write("file", b"x")
        os.environ[env.S3_SECRET_KEYS["ca.crt"]] = certificate.read_text()
        store = open_store(minio.new_uri())
        store.write("file", LARGE)
        assert store.read("file", 2**30) == LARGE


@pytest.mark.parametrize(
    ("root", "folder", "file"), [(0o2770, 0o2770, 0o640), (0o1777, 0o700, 0o600)]
)
def test_a_groups_volume_stays_the_groups_whatever_the_umask(root, folder, file, tmp_path):
    tmp_path.chmod(root)
    before = os.umask(0o077)
    try:
        open_store(tmp_path / "a").write("b/c", b"")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("a", "a/b", "a/b/c")]
    assert modes == [folder, folder, file]


def test_a_file_system_without_links_serves_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    store = open_store(tmp_path)
    assert [store.create("claim", content) for content in (b"a", b"b")] == [True, False]
    store.upload("copy", tmp_path / "claim", may_link=True)
    assert store.read("copy", 9) == b"a"


@pytest.mark.parametrize("start", [0, 1])
def test_memory_is_written_whole_whether_or_not_the_disk_can_take_it_directly(start, tmp_path):
    with mmap.mmap(-1, 2**21 + 99) as memory, memoryview(memory) as view:
        view[:] = os.urandom(len(view))
        open_store(tmp_path).write("file", view[start:])
        assert (tmp_path / "file").read_bytes() == view[start:]

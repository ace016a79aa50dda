import contextlib
import functools
import gzip
import http.server
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import idx_file
from kfp_trainjob import Error
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.builtin import fashion_mnist_data as data
from kfp_trainjob.trainer.data.builtin import idx
from messages import BAD_DIGEST, assert_line, refused


@pytest.fixture
def mirror(real_data, small_data, tmp_path, monkeypatch):
    """A machine without the data, a web server with it, and no apt."""
    os.environ["KFP_TRAINJOB_CACHE"] = str(tmp_path / "cache")
    monkeypatch.setattr(data, "DEBIAN_FOLDER", tmp_path / "debian")
    (tmp_path / "good").symlink_to(real_data)
    (tmp_path / "other").symlink_to(small_data)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def no_apt(*_):
        raise OSError("apt-get is not here")

    monkeypatch.setattr(data.debian, "unpack", no_apt)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def use(*names):
            urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in names]
            monkeypatch.setattr(data, "MIRRORS", urls)
            return requests

        yield use
        server.shutdown()


def test_it_is_downloaded_once_from_the_first_mirror_whose_checksums_match(mirror):
    requests = mirror("absent", "other", "good")
    with ThreadPoolExecutor() as ranks:
        results = list(ranks.map(data.load, ["test"] * 3))
    assert [len(labels) for _, labels in results] == [10_000] * 3
    assert len([path for path in requests if "good" in path]) == 4


def test_debians_folder_comes_before_any_download(mirror, real_data):
    requests = mirror("good")
    data.DEBIAN_FOLDER.symlink_to(real_data)
    assert (data.locate(), requests) == (data.DEBIAN_FOLDER, [])


def test_debians_package_comes_last(mirror, real_data, monkeypatch):
    def unpack(package, scratch):
        shutil.copytree(real_data, scratch / data.DEBIAN_FOLDER.relative_to("/"))
        return scratch

    mirror("absent")
    monkeypatch.setattr(data.debian, "unpack", unpack)
    assert len(data.load("test")[1]) == 10_000


def test_without_any_source_it_fails_and_invents_nothing(mirror, tmp_path):
    mirror("other")
    with refused(UsageError, "data_dir") as caught:
        data.load("train")
    assert_line(caught.value.evidence, "/other", BAD_DIGEST)
    assert_line(caught.value.evidence, "apt-get is not here")
    assert not list((tmp_path / "cache").rglob("*.gz"))


@pytest.mark.parametrize(
    ("rename", "unzip"),
    [
        (lambda name: f"FashionMNIST/raw/{name[:-3]}", True),
        (lambda name: name[:-3].replace("-idx", ".idx"), True),
        (lambda name: name, True),
        (str.upper, False),
    ],
)
def test_a_folder_as_people_have_it_reads_the_same(rename, unzip, small_data, tmp_path):
    for path in small_data.iterdir():
        target = tmp_path / rename(path.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.decompress(path.read_bytes()) if unzip else path.read_bytes())
    assert data.load("test", str(tmp_path)) == data.load("test", str(small_data))


@pytest.mark.parametrize(
    ("labels", "facts"), [(bytes(499), ["(499,)", "(500, 28, 28)"]), (bytes([10] * 500), [10, 9])]
)
def test_labels_that_do_not_fit_are_refused(labels, facts, small_data, tmp_path):
    folder = shutil.copytree(small_data, tmp_path / "data")
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(idx_file([len(labels)], labels))
    with refused(UsageError, folder, *facts):
        data.check(str(folder))


@given(cut=st.integers(0, 60), junk=st.binary(max_size=3), zipped=st.booleans())
def test_a_damaged_idx_file_is_refused_or_has_its_declared_shape(
    cut, junk, zipped, tmp_path_factory
):
    content = idx_file([4, 3], bytes(range(12)))
    path = tmp_path_factory.getbasetemp() / "damaged-idx"
    path.write_bytes((gzip.compress(content) if zipped else content)[:cut] + junk)
    with contextlib.suppress(Error):
        array = idx.read(path, "")
        assert (array.shape, len(array.values)) == ((4, 3), 12)

"""The cache of `packages`, with the real pip and a folder of wheels for an index."""

import shutil
import zipfile

import pytest

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.runtime import pip_install
from messages import INSTALLING, NOTE, assert_line, lines_with, refused


def release(folder, version, word):
    folder.mkdir(exist_ok=True)
    path, info = folder / f"greeting-{version}-py3-none-any.whl", f"greeting-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("greeting.py", word)
        about = f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", about)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def installed(*requirements):
    return (pip_install.install(requirements) / "greeting.py").read_text()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KFP_TRAINJOB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))


@pytest.mark.process
def test_a_new_release_is_installed_and_the_last_one_serves_offline(tmp_path, monkeypatch, capsys):
    release(tmp_path / "index", "1.0", "old")
    assert installed("greeting") == "old"
    release(tmp_path / "index", "2.0", "new")
    assert installed("greeting") == "new"
    monkeypatch.delenv("PIP_FIND_LINKS")
    assert installed("greeting") == "new"
    log = capsys.readouterr().err
    assert len(lines_with(log, INSTALLING)) == 2
    assert_line(log, NOTE, "greeting", "2.0")


@pytest.mark.process
def test_a_wheel_that_was_built_again_or_removed_is_not_taken_from_the_cache(tmp_path):
    assert installed(str(release(tmp_path / "dist", "1.0", "old"))) == "old"
    wheel = release(tmp_path / "dist", "1.0", "new")
    assert installed(str(wheel)) == "new"
    shutil.rmtree(tmp_path / "dist")
    with refused(UsageError, wheel):
        installed(str(wheel))

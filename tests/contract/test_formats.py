"""The parsers of the contract, with seeded properties."""

import contextlib
import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfp_trainjob import Error
from kfp_trainjob.contract import bundle, uris
from kfp_trainjob.contract.checkpoint_manifest import File, Manifest
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.contract.failure import Failure, first_failure
from kfp_trainjob.contract.manifest_details import Details, Provenance
from kfp_trainjob.contract.util import line_reader
from messages import UPGRADE, refused

MANIFEST = Manifest(
    "checkpoint", {"a/b": File(1, "00")}, Details(step=3, provenance=Provenance(params={"lr": 0.1}))
)


@given(st.integers(0, len(MANIFEST.dumps()) - 1), st.integers(0, 255))
def test_a_changed_manifest_is_refused_or_means_the_same(position, byte):
    content = bytearray(MANIFEST.dumps())
    content[position] = byte
    with contextlib.suppress(Error):
        assert Manifest.loads(bytes(content), "uri") == MANIFEST


def test_a_manifest_that_an_editor_saved_again_still_verifies():
    text = json.dumps(json.loads(MANIFEST.dumps()), indent=4, sort_keys=True)
    assert Manifest.loads(text.replace("\n", "\r\n").encode("utf-8-sig"), "uri") == MANIFEST


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", ""])
def test_a_manifest_cannot_name_a_file_outside_its_folder(name):
    with refused(IntegrityError, "s3://a/b", repr(name)):
        Manifest.loads(Manifest("checkpoint", {name: File(1, "00")}, Details()).dumps(), "s3://a/b")


def test_a_newer_format_asks_for_an_upgrade():
    with refused(UsageError, "version 2", UPGRADE):
        Manifest.loads(b'{"format_version": 2}', "uri")


NAMES = st.from_regex(r"[a-zé ]{1,8}(/[a-z]{1,120})?\.py", fullmatch=True)


@given(st.dictionaries(NAMES, st.binary(), max_size=5))
def test_a_bundle_depends_only_on_its_files(files):
    packed = bundle.pack(files)
    assert bundle.read(packed) == files
    assert bundle.pack(dict(reversed(files.items()))) == packed
    assert bundle.digest(gzip.compress(gzip.decompress(packed), 1)) == bundle.digest(packed)


@pytest.mark.parametrize(("name", "kind"), [("../x", tarfile.REGTYPE), ("x", tarfile.SYMTYPE)])
def test_a_bundle_cannot_write_outside_its_folder(name, kind, tmp_path):
    packed, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, "/etc/passwd"
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(entry)
    with refused(UsageError, repr(name)):
        bundle.unpack(packed.getvalue(), tmp_path / "code")


@pytest.mark.parametrize(
    ("given_uri", "expected"),
    [("S3://bucket//a/./b/", "s3://bucket/a/b"), ("pvc://c", "pvc://c"), ("file:///a/b/", "/a/b")],
)
def test_a_uri_has_one_spelling(given_uri, expected):
    assert str(uris.parse(given_uri)) == expected


@given(st.sampled_from(["s3://", "pvc://", "s3:/", "/"]), st.text("abc./", max_size=12))
def test_a_uri_is_refused_or_stable_and_inside_its_root(scheme, rest):
    with contextlib.suppress(Error):
        location = uris.parse(scheme + rest)
        assert uris.parse(str(location)) == location
        assert uris.parse(str(location / "x")) == location / "x"
        assert ".." not in location.path.split("/")


@given(
    st.lists(st.text(st.characters(exclude_characters="\r\n", codec="utf-8"))), st.integers(1, 9)
)
def test_lines_come_out_whole_however_the_bytes_arrive(texts, size):
    data = "".join(text + ("\r\n" if i % 2 else "\n") for i, text in enumerate(texts)).encode()
    assert list(line_reader.split(data[i : i + size] for i in range(0, len(data), size))) == texts


def test_a_progress_bar_is_thinned_out_and_an_endless_line_is_cut():
    assert list(line_reader.split([b"\r1%\r2%\r3%\r100%\n"])) == ["1%", "100%"]
    assert max(map(len, line_reader.split([b"x" * 65536] * 4))) == line_reader.MAX_LINE_CHARS


@given(st.text(max_size=20), st.integers(0, 3000))
def test_a_report_fits_a_termination_message_and_keeps_the_last_line(text, repeats):
    report = Failure(
        0, 1, 0.0, 1, message=text * 50, evidence=text * repeats + "\nValueError: x"
    ).dumps()
    assert len(report.encode()) < 2048
    assert Failure.loads(report).evidence.endswith("ValueError: x")


def test_the_cause_comes_before_its_echoes_whatever_the_clocks_say():
    echo = Failure(0, 1, 1.0, 0, evidence="RuntimeError: Connection closed by peer [127.0.0.1]:1")
    stopped = Failure(2, -15, 0.0, 2, followed=True)
    cause, later = (Failure(1, 1, time, 1, evidence="ValueError") for time in (5.0, 6.0))
    assert first_failure([later, echo, stopped, cause]) == cause
    assert first_failure([stopped, echo]) == echo

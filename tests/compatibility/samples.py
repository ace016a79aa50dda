"""Finds the golden samples of every release, and unpacks them for a test."""

import functools
import json
import os
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

GOLDEN = Path(__file__).resolve().parents[1] / "golden"
NAMES = [f"{path.parent.name}/{path.stem[:-4]}" for path in sorted(GOLDEN.glob("*/*.tar.xz"))]


@functools.cache
def expected_of(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def named(*kinds):
    """Return the names of these samples in every release."""
    found = [name for name in NAMES if name.partition("/")[2] in kinds]
    assert found, f"No release has the sample {kinds}."
    return found


def having(key):
    found = [name for name in NAMES if expected_of(name).get(key)]
    assert found, f"No sample has recorded {key}."
    return found


def cases(key, *, tensorflow=False):
    """Return a test's parameters: each entry of that list of outputs, with its sample's name."""
    return [
        pytest.param(name, entry, id=f"{name}-{number}")
        for name in having(key)
        if name.endswith("/keras") == tensorflow
        for number, entry in enumerate(expected_of(name)[key])
    ]


def close_to(values, tolerance=1e-4):
    """Another CPU or release of torch adds numbers in another order."""
    return pytest.approx(values, rel=tolerance, abs=tolerance)


def assert_same_outputs(kind, actual, recorded):
    __tracebackhide__ = True
    # 8-bit kernels round differently from CPU to CPU.
    tolerance = 0.1 if kind == "onnx-int8" else 1e-4
    assert actual == {**recorded, "values": close_to(recorded["values"], tolerance)}, kind


@dataclass(frozen=True)
class Sample:
    """A test's own copy of a sample, which is a storage that its user has moved."""

    folder: Path
    expected: dict

    @property
    def storage(self):
        return self.folder / "storage"

    @property
    def project(self):
        return self.folder / "project"

    def uri(self, relative):
        return str(self.storage / relative)

    def with_uri(self, row):
        return {**row, "uri": self.uri(row["uri"])}


def unpack(name, folder):
    with tarfile.open(GOLDEN / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    _provide_inputs(folder / "inputs", Path(expected_of(name)["home"], "inputs"))
    return folder


def _provide_inputs(source, target):
    """Put the data and the base model at the path that the sealed manifests name.

    All test runs on a computer share these files, so each arrives whole and is then only read.
    """
    for path in filter(Path.is_file, source.rglob("*")):
        shared, content = target / path.relative_to(source), path.read_bytes()
        if shared.is_file() and shared.read_bytes() == content:
            continue
        shared.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=target.parent)
        with open(descriptor, "wb") as file:
            file.write(content)
        os.chmod(partial, 0o644)
        os.replace(partial, shared)


def copy(name, unpacked, folder):
    def copy_file(source, target):
        # The large files are committed weights, which nothing writes to.
        (os.link if os.path.getsize(source) > 2**20 else shutil.copy2)(source, target)

    shutil.copytree(unpacked, folder, copy_function=copy_file)
    return Sample(folder, expected_of(name))

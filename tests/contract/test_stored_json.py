"""The dataclasses of stored records write the JSON that they read."""

import functools
import json
import tarfile
from dataclasses import replace

import pytest

from helpers import ROOT
from kfp_trainjob.contract.checkpoint_manifest import Manifest
from kfp_trainjob.contract.manifest_details import Details
from kfp_trainjob.contract.util.typed_json import ShapeError
from kfp_trainjob.storage.registry.aliases import Move
from kfp_trainjob.storage.registry.retrain_history import RetrainRecord

GOLDEN = ROOT / "tests/golden"


@functools.cache
def archived():
    found = {}
    for path in GOLDEN.rglob("*.tar.xz"):
        with tarfile.open(path) as archive:
            wanted = (each for each in archive if each.isfile() and each.name.endswith(".json"))
            found |= {path / each.name: archive.extractfile(each).read() for each in wanted}
    return found | {path: path.read_bytes() for path in GOLDEN.rglob("*.json")}


def golden(pattern):
    found = [content for path, content in archived().items() if path.match(pattern)]
    assert found
    return found


def test_every_golden_manifest_keeps_its_json_and_its_digest():
    for content in golden("manifest.json"):
        stored, manifest = json.loads(content), Manifest.loads(content, "")
        assert (json.loads(manifest.dumps()), manifest.digest) == (stored, stored["digest"])


@pytest.mark.parametrize("kind", [Move, RetrainRecord])
def test_every_golden_record_keeps_its_json(kind):
    stored = list(map(json.loads, golden(f"{kind.KIND}-0*.json")))
    assert [kind.from_json(each).to_json() for each in stored] == stored


def test_nulls_and_unknown_fields_survive_a_change():
    stored = {"later": [1], "model": None, "step": 1, "provenance": {"later": 2, "params": None}}
    assert replace(Details.from_json(stored), step=2).to_json() == {**stored, "step": 2}


@pytest.mark.parametrize(
    ("stored", "field"),
    [
        ({"source": {"uri": "a"}}, "digest"),
        ({"formats": {"onnx": []}}, "onnx"),
        ({"score": ""}, "score"),
    ],
)
def test_json_of_another_shape_names_the_field(stored, field):
    with pytest.raises(ShapeError, match=field):
        Details.from_json(stored)

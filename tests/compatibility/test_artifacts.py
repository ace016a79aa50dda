"""The KFP artifacts of a stored run still lead to their checkpoint, export and scores."""

import pytest
from compatibility import internals, samples
from compatibility.samples import close_to

from helpers import pipeline_file
from messages import assert_error, assert_names

pytestmark = pytest.mark.parametrize("name", samples.named("recipe"))


@pytest.fixture
def artifacts(sample):
    """The three files, with the storage's new folder in their URIs."""
    paths = {}
    for kind in ("checkpoint", "model", "evaluation"):
        path = paths[kind] = sample.storage / sample.expected["artifacts"][kind]
        path.write_text(path.read_text().replace(sample.expected["home"], str(sample.folder)))
    return paths


@pytest.mark.parametrize("kind", ["checkpoint", "model"])
def test_an_imported_pointer_leads_to_its_model(sample, artifacts, kind, command, tmp_path):
    pipeline = f"""
        @dsl.pipeline
        def imported() -> str:
            pointer = dsl.importer(artifact_uri={str(artifacts[kind])!r}, artifact_class=dsl.Model)
            return export(checkpoint=pointer.output, formats=["safetensors"]).outputs["model_uri"]
    """
    uri = command("run", pipeline_file(tmp_path, pipeline, "imported.py"))["Output"]
    source = command("checkpoints", "show", uri)["source"]
    assert source["uri"] == sample.uri(sample.expected["artifacts"][f"{kind}_uri"])


def test_an_evaluation_is_written_back_byte_for_byte(artifacts, tmp_path):
    internals.copy_evaluation(artifacts["evaluation"], tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == artifacts["evaluation"].read_bytes()


@pytest.fixture
def promote(sample, artifacts, command, tmp_path):
    def promote(**changes):
        arguments = {"model": artifacts["model"], "evaluation": artifacts["evaluation"]}
        arguments |= {"scores": sample.expected["artifacts"]["scores"], "beat_current": True}
        return internals.promote_artifacts(tmp_path, alias="production", **arguments | changes)

    return promote


def test_an_evaluation_says_how_to_score_the_current_model(sample, promote, command):
    recorded = sample.expected["artifacts"]
    new, current = (recorded[key]["macro_f1"] for key in ("scores", "scores_of_move_1"))
    command("checkpoints", "rollback", "production", "--to", 1)
    promoted, reason = promote()
    assert promoted
    assert_names(reason, f"{new:.6g}", f"{current:.6g}")
    (row,) = command("checkpoints", "aliases")
    assert (row["uri"], row["metric"]) == (sample.uri(recorded["model_uri"]), "macro_f1")
    assert row["score"] == close_to(new)


def test_an_evaluation_is_not_taken_for_another_models(sample, artifacts, promote, capsys):
    own, other = sample.expected["artifacts"]["model_uri"], sample.expected["history"][0]["uri"]
    artifacts["model"].write_text(artifacts["model"].read_text().replace(own, other))
    with pytest.raises(SystemExit) as ended:
        promote()
    assert ended.value.code == 2
    scored = sample.uri(sample.expected["artifacts"]["checkpoint_uri"])
    assert_error(capsys.readouterr().err, scored)

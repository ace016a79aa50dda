import json
import shutil

import pytest

from helpers import cli, commit_export, pipeline_file, run_json, write
from messages import (
    NO_KNOWN_DIFFERENCE,
    NOTE,
    RUNS_STORED_CODE,
    WEIGHTS_IDENTICAL,
    assert_error,
    assert_line,
    assert_names,
)


@pytest.mark.process
def test_a_script_is_compared_by_its_tensors_and_a_lone_export_by_its_digests(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import os, time, torch
        def net():
            return torch.nn.Linear(2, 2)
        if __name__ == "__main__":
            torch.manual_seed(int(os.environ.get("SEED", 0)))
            saved = {"model": net().state_dict(), "time": time.time()}
            torch.save(saved, os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/last.pt")
        """,
    )
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p() -> str:
            made = train(code="train.py", model="train:net", env={"SEED": 7})
            given = {"formats": ["safetensors"], "input_shape": [2]}
            return export(checkpoint=made.outputs["checkpoint"], **given).outputs["model_uri"]
        """,
    )
    uri = run_json("pipe.py", cwd=tmp_path)["Output"]
    (tmp_path / "train.py").unlink()

    done = cli("reproduce", uri, cwd=tmp_path, env={"SEED": "7"})
    assert_names(done.stdout, WEIGHTS_IDENTICAL)
    assert_line(done.stderr, RUNS_STORED_CODE, uri)

    shutil.rmtree(tmp_path / "kfp-trainjob-runs" / "checkpoints")
    done = cli("reproduce", uri, "--json", cwd=tmp_path, status=1)
    assert_names(json.loads(done.stdout)["weights"], "last.pt")
    assert_line(done.stderr, NOTE, "SEED")
    assert_error(done.stderr, "last.pt", NO_KNOWN_DIFFERENCE)


@pytest.mark.parametrize(("name", "fact"), [("none", "manifest.json"), ("x", "train")])
def test_what_cannot_be_made_again_is_refused(name, fact, tmp_path, call):
    commit_export(tmp_path, "x")
    uri = f"exports/export-{name}"
    assert_error(call("reproduce", uri, status=2).err, uri, fact, "checkpoint_uri")

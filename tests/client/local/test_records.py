"""Whole local runs: what they record, and what they refuse to take for the same work."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import cli, commit_folder, pipeline_file, run_json, write
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.runtime import warm_start
from messages import (
    ALREADY_DONE,
    COMMITTED,
    RUN_ID,
    assert_error,
    assert_line,
    assert_names,
    lines_with,
    names,
)

pytestmark = pytest.mark.process


def shell_pipeline(folder, script, arguments="", parameters=""):
    """A TFJob starts no torchrun, and so is the quickest job."""
    write(folder, "job.sh", f"cd $KFP_TRAINJOB_OUTPUT_DIR\n{script}")
    body = f"""
        @dsl.pipeline
        def p({parameters}) -> str:
            return train(code="job.sh", kind="TFJob", {arguments}).outputs["checkpoint_uri"]
    """
    return pipeline_file(folder, body)


def test_a_resume_notices_env_and_named_files_before_and_after_the_job_finishes(tmp_path):
    base, logs = write(tmp_path, "base.txt", "1"), write(tmp_path, "logs/old", "").parent
    shell_pipeline(
        tmp_path,
        f"date +%N >> $2/new; echo 1 > model.pt; test -e {tmp_path}/fixed",
        f'env={{"LR": lr, "NCCL_DEBUG": debug}}, args=["{base}", "{logs}"]',
        'lr: str = "made-up-1", debug: str = "WARN"',
    )
    run_id = RUN_ID.search(cli("run", "pipe.py", cwd=tmp_path, status=1).stderr)[1]
    write(tmp_path, "fixed", "")

    def resume(*words, status=0):
        return cli("run", "pipe.py", "--resume", run_id, *words, cwd=tmp_path, status=status).stderr

    for outcome in (COMMITTED, ALREADY_DONE):
        base.write_text("2")
        log = resume("-p", "lr=made-up-2", status=2)
        assert_error(log, "env.LR", "args[0]", "KFP_TRAINJOB_RESUME_CHANGED")
        assert not names(log.splitlines()[-1], "args[1]")
        for path in tmp_path.glob("*/checkpoints/**/*.json"):
            assert "made-up" not in path.read_text()
        base.write_text("1")
        assert_names(resume("-p", "debug=INFO"), outcome)


@pytest.mark.parametrize("reads", [True, False])
def test_a_script_has_a_parent_only_if_it_read_the_warm_start(reads, tmp_path):
    source = commit_folder(write(tmp_path, "first/model.pt", "1").parent, tmp_path / "stored")
    warm_start.fetch(Committed.open(source), tmp_path / "probe")
    warm_start.watch(tmp_path / "probe")
    if warm_start.was_used(tmp_path / "probe"):
        pytest.skip("This file system keeps no access times.")
    # Only the first attempt could read it, and that one fails.
    first = "cp $KFP_TRAINJOB_WARM_START_DIR/model.pt ." if reads else "echo 2 > model.pt"
    script = f"test -e model.pt && exit 0; {first}; exit 1"
    shell_pipeline(tmp_path, script, f'warm_start="{source}"')
    run_id = RUN_ID.search(cli("run", "pipe.py", cwd=tmp_path, status=1).stderr)[1]
    uri = run_json("pipe.py", "--resume", run_id, cwd=tmp_path)["Output"]
    parent = Committed.open(uri).manifest.details.provenance.parent
    assert parent == (Committed.open(source).reference if reads else None)


def test_reproduce_compares_every_result_lists_logs_and_checks_the_data_first(tmp_path):
    table, starts = write(tmp_path, "table.csv", "1"), tmp_path / "starts"
    script = f"""
        echo >> {starts}; date +%N > train.log; echo cat,dog > labels.pkl
        echo $SEED > model.joblib
    """
    shell_pipeline(tmp_path, script, f'args=["{table}"], env={{"SEED": 1}}')
    uri = run_json("pipe.py", cwd=tmp_path)["Output"]

    def reproduce(seed, status):
        done = cli("reproduce", uri, "--json", cwd=tmp_path, env={"SEED": seed}, status=status)
        result = json.loads(done.stdout)
        return result, [(each["kind"], each["name"]) for each in result["differences"]]

    result, differences = reproduce(1, status=0)
    assert (result["identical"], result["logs"], differences) == (True, ["train.log"], [])
    result, differences = reproduce(2, status=1)
    assert_names(result["weights"], "model.joblib")
    assert differences == [("variables", "SEED")]
    table.write_text("2")
    result, differences = reproduce(1, status=1)
    assert (result["identical"], differences) == (False, [("data", "args[0]")])
    assert len(starts.read_text()) == len(list(tmp_path.glob("*/checkpoints/*"))) == 3


RECIPE = """
    import torch
    from kfp_trainjob.trainer import Recipe

    def data():
        x = torch.tensor([[float(line)] for line in open("TABLE")])
        return torch.utils.data.TensorDataset(x, 2 * x)

    def recipe():
        return Recipe(
            model=lambda: torch.nn.Linear(1, 1), train_data=data, validation_data=data,
            loss=torch.nn.functional.mse_loss, monitor="mae",
        )
"""


def test_a_recipe_records_its_metric_and_is_not_reproduced_on_other_data(tmp_path):
    table = write(tmp_path, "table.txt", "0.1\n0.7\n")
    write(tmp_path, "r.py", RECIPE.replace("TABLE", str(table)))
    body = """
        @dsl.pipeline
        def p() -> str:
            return train(code="r.py", recipe="r:recipe").outputs["checkpoint_uri"]
    """
    uri = run_json(pipeline_file(tmp_path, body), cwd=tmp_path)["Output"]
    details = Committed.open(uri).manifest.details.to_json()
    assert (details["metric"], details["higher_is_better"]) == ("mae", False)
    shutil.rmtree(Path(uri).with_name("steps"))

    table.write_text("0.1\n0.8\n")
    done = cli("reproduce", uri, cwd=tmp_path, status=1)
    assert_line(done.stdout, "data", details["provenance"]["data_fingerprint"])
    assert not list(tmp_path.glob("*/checkpoints/*/steps"))


SWEEP = """
    from kfp_trainjob.components import sweep

    @dsl.pipeline
    def p() -> dict:
        train = {"code": "job.sh", "kind": "TFJob"}
        return sweep(train=train, space={"n": [2, 1, 3]}, max_parallel=1, DIRECTION).params
"""


def test_a_sweep_of_bare_numbers_stops_after_one_trial_and_resumes_with_a_direction(tmp_path):
    write(
        tmp_path,
        "job.sh",
        "echo $KFP_TRAINJOB_PARAMS | tr -dc 0-9 > $KFP_TRAINJOB_OUTPUT_DIR/score.json",
    )
    pipeline_file(tmp_path, SWEEP.replace("DIRECTION", ""))
    log = cli("run", "pipe.py", cwd=tmp_path, status=2).stderr
    assert_error(log, "higher_is_better", "trial 1")
    assert len(lines_with(log, COMMITTED)) == 1

    pipeline_file(tmp_path, SWEEP.replace("DIRECTION", "higher_is_better=False"))
    done = cli("run", "pipe.py", "--resume", RUN_ID.search(log)[1], "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["Output"] == {"n": 1}
    assert len(lines_with(done.stderr, COMMITTED)) == 2

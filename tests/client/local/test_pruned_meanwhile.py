"""Real steps and jobs, with a pruner at work beside them."""

import json
import shutil

import pytest

from helpers import cli, commit_export, pipeline_file, run_json, write
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from messages import RESUMED, RUN_ID

pytestmark = pytest.mark.process


def test_a_checkpoint_stays_while_it_is_evaluated_and_exported(tmp_path):
    storage = tmp_path / "kfp-trainjob-runs"
    uri = Committed.open(commit_export(storage, "old")).with_weights().store.uri
    write(
        tmp_path,
        "model.py",
        f"""
        import numpy

        def load(folder):
            from kfp_trainjob.client.cli.main import main
            assert main(["checkpoints", "prune", {str(storage)!r}, "--older-than", "1d"]) == 0
            return lambda batch: numpy.asarray(batch) * 2.0

        def data():
            return numpy.array([[0.5], [1.5]]), numpy.array([[1.0], [3.0]]) + 0.25
        """,
    )
    pipeline = pipeline_file(
        tmp_path,
        f"""
        from model import data, load

        @dsl.pipeline
        def p() -> str:
            scored = evaluate(checkpoint={uri!r}, load=load, data=data, task="regression")
            made = export(checkpoint={uri!r}, load=load, input_shape=[1]).after(scored)
            return made.outputs["model_uri"]
        """,
    )
    export = Committed.open(run_json(pipeline, cwd=tmp_path)["Output"])
    assert export.relative(export.source).store.uri == uri
    assert not (storage / "exports/export-old").exists()


def test_a_job_with_a_save_resumes_though_its_warm_start_is_gone(tmp_path):
    start = Committed.open(commit_export(tmp_path / "other", "a")).with_weights().store.uri
    pipeline = pipeline_file(
        tmp_path,
        f"""
        def fit():
            import torch
            from kfp_trainjob.trainer import Checkpointer
            with Checkpointer(state={{"value": torch.zeros(1)}}) as checkpointer:
                if checkpointer.restore() is None:
                    checkpointer.save(5)
                    checkpointer.wait()
                    raise RuntimeError("the first attempt")

        @dsl.pipeline
        def p() -> str:
            return train(code=fit, warm_start={start!r}).outputs["checkpoint_uri"]
        """,
    )
    run_id = RUN_ID.search(cli("run", pipeline, cwd=tmp_path, status=1).stderr)[1]
    shutil.rmtree(tmp_path / "other")
    done = cli("run", pipeline, "--resume", run_id, "--json", cwd=tmp_path)
    assert RESUMED.search(done.stderr)[1] == "5"
    assert Committed.open(json.loads(done.stdout)["Output"]).manifest.kind == "checkpoint"

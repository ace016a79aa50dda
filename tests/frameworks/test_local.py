"""Each framework's real processes, in a local pipeline."""

import shutil

import pytest

from helpers import ROOT, pipeline_file, write
from messages import EXPORTED, assert_error, assert_line, lines_with
from testbed.snippets import shell, snippet

EXAMPLES = ROOT / "examples/kinds"


@pytest.mark.parametrize(
    ("pipeline", "trained", "exported"),
    [
        ("keras_workers", "[worker 1] Trained on 2 workers.", "savedmodel"),
        ("keras_servers", "[chief] Trained with the weights on /job:ps/", "savedmodel"),
        ("mpi -p procs=2", "Trained on 4 ranks.", "native"),
        ("ray", "[driver] Trained on 2 workers.", "onnx"),
        ("jax", "Trained on 2 processes.", "native"),
        ("xgboost", "[node 1] Trained on 2 workers.", "native"),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_example_learns_and_its_export_is_compared(pipeline, trained, exported, run):
    name, *options = pipeline.split()
    accuracy, log = run(f"{EXAMPLES}/pipelines.py:{name}", *options)
    assert accuracy > 0.93
    assert trained in log
    assert_line(log, EXPORTED, exported)


def test_the_command_in_the_docs(command, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    text = snippet("docs/kinds.md", "keras_workers")
    log = shell(text, tmp_path, python=command.keywords["command"])
    assert_line(log, EXPORTED, "savedmodel")


def test_every_keras_format_and_the_export_is_promoted_and_trained_on(run, tmp_path):
    for name in ("points.py", "with_keras.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p() -> float:
            trained = train(kind="TFJob", code="with_keras.py").outputs["checkpoint"]
            model = export(checkpoint=trained, formats=["savedmodel", "keras", "onnx"]).outputs
            scores = evaluate(checkpoint=trained, data="points:test_data").outputs["scores"]
            promoted = promote(model=model["model"], scores=scores, at_least=0.9).outputs
            train(kind="TFJob", command=["sh", "-c", "ls $KFP_TRAINJOB_WARM_START_DIR/*.keras"],
                  warm_start=promoted["alias_uri"])
            graph = {"checkpoint": model["model"], "weights": "savedmodel"}
            again = evaluate(**graph, data="points:test_data")
            return again.outputs["score"]
        """,
    )
    accuracy, log = run("pipe.py")
    assert accuracy > 0.93
    assert len(lines_with(log, EXPORTED)) == 3
    assert "warm-start/model.keras" in log


@pytest.mark.parametrize(
    ("kind", "script", "who"),
    [
        (
            "MPIJob",
            "from mpi4py import MPI\nassert MPI.COMM_WORLD.rank == 0, 'bad'\n"
            "MPI.COMM_WORLD.allreduce(1)",
            ["rank 1", "node 1"],
        ),
        ("RayJob", "assert False, 'bad'", ["driver"]),
    ],
)
def test_a_failure_ends_the_run_with_its_traceback(kind, script, who, command, tmp_path):
    write(tmp_path, "work.py", script)
    body = f"@dsl.pipeline\ndef p():\n    train(kind={kind!r}, code='work.py', num_nodes=2)"
    log = command("run", pipeline_file(tmp_path, body), status=1).stderr
    *_, cause, verdict = log.splitlines()
    assert cause == "AssertionError: bad"
    assert_error(verdict, *who, "code 1")
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.parametrize("labels", ["[1, 2, 3]", "['b', 'c', 'a']"])
@pytest.mark.parametrize("method", ["", ".predict"])
def test_a_classifiers_own_labels_are_its_classes(labels, method, run, tmp_path):
    script = f"""
        import numpy
        from sklearn.tree import DecisionTreeClassifier

        def load(folder):
            return DecisionTreeClassifier().fit(numpy.eye(3), {labels}){method}

        def data():
            return numpy.eye(3)[:2], numpy.array({labels}[:2])
    """
    write(tmp_path, "work.py", script)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p() -> float:
            trained = train(kind="TFJob", code="work.py").outputs["checkpoint"]
            return evaluate(checkpoint=trained, load="work:load", data="work:data").outputs["score"]
        """,
    )
    assert run("pipe.py")[0] == 1

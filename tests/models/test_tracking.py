import os
import sys

import mlflow
import pytest
import requests
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT, pipeline_file, write
from kfp_trainjob.launcher.local.process_guard import GuardedProcess
from testbed.servers import free_ports, until

WORK = """
    import os, signal, sys, time
    import numpy

    def load(folder):
        return lambda rows: rows

    def data():
        return numpy.eye(2), numpy.arange(2)

    if __name__ == "__main__":
        mark = os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/started"
        if not os.path.exists(mark):
            open(mark, "w").close()
            print("epoch 1/1  step 1/2  loss 0.9000  10 examples/s  1 s left")
            time.sleep(float(sys.argv[1]))
            with open(f"/proc/{os.getppid()}/stat") as file:
                os.kill(int(file.read().split()[3]), signal.SIGTERM)
            time.sleep(60)
        print("epoch 1/1  step 2/2  loss 3e-5  10 examples/s  0 s left")
        print("Metrics at step 2: top.5 (%) 0.75, odd nan")
"""
PIPELINE = """
    @dsl.pipeline
    def p(pause: int) -> str:
        trained = train(kind="TFJob", code="work.py", args=[pause], params={"rate": 0.1}).outputs
        evaluate(checkpoint=trained["checkpoint"], load="work:load", data="work:data")
        made = export(checkpoint=trained["checkpoint"], load="work:load", input_shape=[2])
        return made.outputs["model_uri"]
"""


@pytest.fixture
def tracked(run, tmp_path):
    def tracked(url, pause):
        write(tmp_path, "work.py", WORK)
        write(tmp_path, "site.toml", f'tensorboard = true\nmlflow = {{ uri = "{url}" }}')
        return run(pipeline_file(tmp_path, PIPELINE), "--site", "site.toml", pause=pause)

    return tracked


@pytest.fixture
def server(tmp_path):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    variables = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = GuardedProcess(
        [*command, "--no-serve-artifacts", f"--default-artifact-root={tmp_path}"],
        env=variables,
        grace=0,
        on_line=print,
    )

    def answers():
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.RequestException:
            return False

    until(answers, 120)
    yield f"http://127.0.0.1:{port}"
    process.terminate()
    process.wait()


def test_one_run_has_the_metrics_of_both_attempts_the_scores_and_the_model(server, tracked):
    outputs, log = tracked(server, pause=20)
    client = mlflow.MlflowClient(server)
    (found,) = client.search_runs([client.get_experiment_by_name("kfp-trainjob").experiment_id])

    assert "Restarting (1 of 2)" in log
    losses = client.get_metric_history(found.info.run_id, "loss")
    assert [(each.step, each.value) for each in losses] == [(1, 0.9), (2, 3e-5)]
    assert {"test/accuracy": 1, "top_5 ___": 0.75}.items() <= found.data.metrics.items()
    assert (found.info.status, found.data.params["rate"]) == ("FINISHED", "0.1")
    assert found.data.tags["kfp_trainjob.model_uri"] == outputs["Output"]


def test_a_server_that_is_down_fails_nothing_and_tensorboard_goes_on(tracked, tmp_path):
    _, log = tracked(f"http://127.0.0.1:{free_ports(1)[0]}", pause=0)
    assert "The metrics do not reach mlflow, and the job goes on" in log
    events = EventAccumulator(str(next(tmp_path.glob("*/checkpoints/*/tensorboard")))).Reload()
    assert events.Tensors("loss")[-1].step == 2


def test_the_example_for_own_metrics(run, tmp_path):
    run(ROOT / "examples/own_metrics.py")
    events = EventAccumulator(str(next(tmp_path.glob("*/checkpoints/*/tensorboard")))).Reload()
    assert [each.step for each in events.Tensors("gap")] == [1, 2, 3]

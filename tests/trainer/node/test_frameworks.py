"""Each framework's adapter, from the variables that its operator sets."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.trainer.node import supervisor
from kfp_trainjob.trainer.node.bootstrap import FRAMEWORKS
from kfp_trainjob.trainer.node.output import leftover_processes
from kfp_trainjob.trainer.node.rank_wrapper import RankCommand
from kfp_trainjob.trainer.runtime.topology import Topology
from messages import refused


def adapter(mode, folder, variables, **options):
    os.environ.update(variables)
    return FRAMEWORKS[mode](JobSpec(str(folder), **{"nodes": 3, "procs": 2, **options}), folder)


def tf_config(role, index):
    return {
        "TF_CONFIG": json.dumps({"cluster": {"chief": []}, "task": {"type": role, "index": index}})
    }


@pytest.mark.parametrize(
    ("mode", "variables", "expected"),
    [
        ("torchrun", {"PET_NNODES": "3", "PET_NODE_RANK": "2"}, Topology(2, 3)),
        ("torchrun", {"PET_NNODES": "1:3", env.NODE: "2"}, Topology(2, 1, is_elastic=True)),
        ("mpi-rank", {"OMPI_COMM_WORLD_RANK": "5"}, Topology(2, 3)),
        ("jax", {"JAX_PROCESS_ID": "1"}, Topology(1, 3)),
        ("xgboost", {"DMLC_TASK_ID": "1"}, Topology(1, 3)),
        ("tensorflow", tf_config("chief", 0), Topology(0, 1, "chief")),
        ("tensorflow", tf_config("worker", 0), Topology(0, 1, "worker 0", stores=False)),
    ],
)
def test_a_node_finds_its_place(mode, variables, expected, tmp_path):
    assert adapter(mode, tmp_path, variables).topology == expected


def test_a_runtime_for_another_framework_is_named(tmp_path):
    with refused(UsageError, "JAX_PROCESS_ID", "mlPolicy.jax"):
        adapter("jax", tmp_path, {"PET_NNODES": "3"}, framework="jax")


def run(framework, work, script):
    with framework.launching(RankCommand(["sh", "-c", script], str(work)), None) as launch:
        return supervisor.run(launch, work)


@pytest.mark.process
def test_a_torchrun_in_another_frameworks_job_gets_the_grace_period(tmp_path):
    framework = adapter("jax", tmp_path, {"JAX_PROCESS_ID": "0", env.GRACE_SECONDS: "77"})
    script = "echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT $PET_LOG_DIR > seen"
    assert run(framework, tmp_path, script) is None
    assert (tmp_path / "seen").read_text() == f"77 {tmp_path}/torchrun\n"


@pytest.mark.process
def test_xgboost_numbers_its_workers_across_nodes(tmp_path):
    framework = adapter("xgboost", tmp_path, {"DMLC_TASK_ID": "1"})
    assert run(framework, tmp_path, "touch worker-$DMLC_TASK_ID-of-$DMLC_NUM_WORKER") is None
    assert sorted(path.name for path in tmp_path.glob("worker-*")) == [
        "worker-2-of-6",
        "worker-3-of-6",
    ]


@pytest.mark.process
@pytest.mark.parametrize("has_work", [True, False])
def test_an_mpi_rank_runs_what_its_nodes_first_rank_has_prepared(has_work, tmp_path, monkeypatch):
    monkeypatch.setattr(leftover_processes, "end", lambda: None)  # They would be pytest's own.
    variables = {env.MPI_SESSION: "session", env.CACHE: str(tmp_path / "cache")}
    first, second = (
        adapter("mpi-rank", tmp_path, {**variables, "OMPI_COMM_WORLD_RANK": rank}) for rank in "23"
    )

    def run_node():
        if not has_work:
            following = pool.submit(second.run, sys.exit)
            first.dismiss_ranks()
            return following.result()
        os.environ["PREPARED"] = "yes"
        assert run(first, tmp_path, "touch rank-$RANK-$PREPARED") is None
        del os.environ["PREPARED"]
        failure = second.run(sys.exit)
        first.wait_for_ranks()
        return failure

    with ThreadPoolExecutor(1) as pool:
        assert first.run(run_node) is None
    made = sorted(path.name for path in tmp_path.glob("rank-*"))
    assert made == (["rank-2-yes", "rank-3-yes"] if has_work else [])

"""Which settings go with which kind of job, and what a manifest may hold."""

import pytest
from kfp import dsl

from helpers import ROOT, write
from kfp_trainjob.components import train
from kfp_trainjob.contract.errors import UsageError

JOB = (ROOT / "examples/kinds/job.yaml").read_text()
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData: {key: value}\n"


def refusal(**arguments):
    def body():
        train(**arguments)

    with pytest.raises(UsageError) as raised:
        dsl.pipeline(body)
    return raised.value.report()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"kind": "TensorJob"}, "TFJob"),
        ({"kind": "RayJob", "min_nodes": 1}, "min_nodes is for a PyTorchJob"),
        ({"num_nodes": 2, "min_nodes": 3}, "no more than num_nodes, 2"),
        ({"kind": "TFJob", "procs_per_node": 2}, "one process on each node"),
        ({"kind": "MPIJob", "command": "mpirun -np 2 work"}, "which the job supplies"),
        ({"ray_cluster": "team", "queue": "a"}, "queue cannot change a RayCluster"),
        ({"kind": "TFJob", "command": None, "recipe": "fashion-mnist"}, "is a torch training"),
    ],
)
def test_settings_that_do_not_go_together(arguments, expected):
    assert expected in refusal(**{"command": ["work"], **arguments})


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        (JOB, {"num_nodes": 3}, "num_nodes does not go with manifest"),
        (f"{JOB}---\n{JOB}", {}, "holds 2 jobs"),
        (f"{JOB}---\n{SECRET}", {}, "holds a Secret"),
        (JOB.replace("name: pytorch", "name: main"), {}, "job.yaml, line 28"),
    ],
    ids=["setting", "two jobs", "secret", "fault"],
)
def test_a_manifest_is_checked_when_the_pipeline_is_written(text, arguments, expected, tmp_path):
    assert expected in refusal(manifest=write(tmp_path, "job.yaml", text), **arguments)

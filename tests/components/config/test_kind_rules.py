"""Which settings go with which kind of job, and what a manifest may hold."""

import pytest
from kfp import dsl

from helpers import ROOT, write
from kfp_trainjob.components import train
from kfp_trainjob.contract.errors import UsageError
from messages import assert_error

JOB = (ROOT / "examples/kinds/job.yaml").read_text()
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData: {key: value}\n"


def refusal(**arguments):
    def body():
        train(**arguments)

    with pytest.raises(UsageError) as raised:
        dsl.pipeline(body)
    return f"{raised.value.evidence}\nerror: {raised.value.message} {raised.value.fix}"


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        ({"kind": "TensorJob"}, ["TensorJob", "TFJob"]),
        ({"kind": "RayJob", "min_nodes": 1}, ["min_nodes", "PyTorchJob", "RayJob"]),
        ({"num_nodes": 2, "min_nodes": 3}, ["min_nodes", 3, "num_nodes", 2]),
        ({"kind": "TFJob", "procs_per_node": 2}, ["tensorflow", "procs_per_node"]),
        ({"kind": "MPIJob", "command": "mpirun -np 2 work"}, ["command", "mpirun"]),
        ({"ray_cluster": "team", "queue": "a"}, ["queue", "ray_cluster"]),
        (
            {"kind": "TFJob", "command": None, "recipe": "fashion-mnist"},
            ["recipe", "tensorflow", "PyTorchJob"],
        ),
    ],
)
def test_settings_that_do_not_go_together(arguments, facts):
    assert_error(refusal(**{"command": ["work"], **arguments}), *facts)


@pytest.mark.parametrize(
    ("text", "arguments", "facts"),
    [
        (JOB, {"num_nodes": 3}, ["num_nodes", "manifest"]),
        (f"{JOB}---\n{JOB}", {}, ["job.yaml", "2 jobs"]),
        (f"{JOB}---\n{SECRET}", {}, ["job.yaml", "Secret", "kubectl"]),
        (JOB.replace("name: pytorch", "name: main"), {}, ["job.yaml", "line 28", "pytorch"]),
    ],
    ids=["setting", "two jobs", "secret", "fault"],
)
def test_a_manifest_is_checked_when_the_pipeline_is_written(text, arguments, facts, tmp_path):
    assert_error(refusal(manifest=write(tmp_path, "job.yaml", text), **arguments), *facts)

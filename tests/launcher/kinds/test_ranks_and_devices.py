"""Every accelerator gets a process, and a job's ranks are named rightly."""

import json
import sys
from types import SimpleNamespace

import pytest

from helpers import cli, pipeline_file
from kfp_trainjob.contract.errors import JobFailed
from kfp_trainjob.contract.failure import FINISHED_MARK, Failure
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.launcher import lifecycle
from kfp_trainjob.launcher.job_output import JobOutput
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.training_operator.adapters import PyTorchJob
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.limits import Limits
from kfp_trainjob.launcher.manifests import render as jobs
from kfp_trainjob.launcher.monitor import pending_reasons
from kfp_trainjob.launcher.monitor.disruptions import DisruptionTracker
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.state import LimitUsage, Phase, Reason, State
from kfp_trainjob.trainer.node import gloo_interface
from kfp_trainjob.trainer.runtime import provenance
from messages import WARNING, assert_error, assert_names, lines_with, refused

MIG = "nvidia.com/mig-2g.20gb"


@pytest.fixture
def render(call, tmp_path):
    def render(resources, status=0, **arguments):
        given = {"command": ["a"], "num_nodes": 2, "resources_per_node": resources, **arguments}
        pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    train(**{given!r})")
        options = ("--trainer", "v2.3", "--storage", "s3://bucket/team", "--json")
        printed = call("jobs", "render", "pipe.py", *options, status=status)
        return printed.err if status else json.loads(printed.out)[0]["spec"]["trainer"]

    return render


@pytest.mark.parametrize(
    ("resources", "arguments", "processes"),
    [
        ({"amd.com/gpu": 4}, {}, 4),
        ({"habana.ai/gaudi": 8}, {}, 8),
        ({"aws.amazon.com/neuroncore": 2}, {}, 2),
        ({"gpu.intel.com/i915": 2}, {}, 2),
        ({"gpu": 2, "rdma/hca": 8, "example.com/nic": 4}, {}, 2),
        ({"vpc.amazonaws.com/efa": 4}, {}, 1),
        ({MIG: 1}, {}, 1),
        ({MIG: 2}, {"procs_per_node": 2}, 2),
        ({"gpu": 2}, {"runtime": "xgboost-distributed"}, 2),
    ],
    ids=str,
)
def test_each_accelerator_gets_a_process(resources, arguments, processes, render):
    assert render(resources, **arguments)["numProcPerNode"] == processes


@pytest.mark.parametrize(
    ("resources", "arguments"),
    [
        ({MIG: 2}, {}),
        ({MIG: 1, "gpu": 1}, {}),
        ({MIG: 2}, {"runtime": "jax-distributed"}),
        ({"example.com/npu": 4}, {}),
        ({"aws.amazon.com/neuron": 4}, {}),
        ({"amd.com/gpu": 1, "nvidia.com/gpu": 1}, {}),
        ({MIG: 1, "nvidia.com/mig-1g.10gb": 1}, {}),
    ],
    ids=str,
)
def test_devices_that_may_sit_idle_are_refused(resources, arguments, render):
    names = ["nvidia.com/gpu" if name == "gpu" else name for name in resources]
    assert_error(render(resources, 2, **arguments), *names, "procs_per_node")


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        ({"resources_per_node": {"gpu": 2}, "procs_per_node": 4}, ["procs_per_node", 4, 2]),
        ({"resources_per_node": {"gpu": 2}, "procs_per_node": 2}, []),
        ({"procs_per_node": 4}, []),
        ({"queue": "a", "grace_period": 300}, ["grace_period", 30, "runtime"]),
        ({"queue": "a", "grace_period": 300, "kind": "PyTorchJob"}, []),
    ],
    ids=str,
)
def test_render_warns_of_a_setting_that_will_not_hold(arguments, facts, call, tmp_path):
    pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    train(command=['a'], **{arguments!r})")
    said = call("jobs", "render", "pipe.py", "--trainer", "v2.3", "--storage", "s3://b1/a").err
    assert len(lines_with(said, WARNING, *facts)) == len(lines_with(said, WARNING)) == bool(facts)


def test_a_mig_slice_is_recorded_as_a_gpu(monkeypatch):
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: "NVIDIA A100\n")
    spec = JobSpec("pvc://models/checkpoints/a", command=["a"], resources={MIG: "1"})
    assert provenance.describe(spec, None).provenance.hardware.get("gpu") == "NVIDIA A100"


def worker(phase):
    """A PyTorchJob's, once the operator's init container has given up on the master's name."""
    init = {"name": "init-pytorch", "state": {"terminated": {"exitCode": 1, "reason": "Error"}}}
    main = {"name": "pytorch", "state": {"waiting": {"reason": "PodInitializing"}}}
    status = {"phase": phase, "initContainerStatuses": [init], "containerStatuses": [main]}
    body = {"metadata": {"name": "a-worker-0", "uid": "1"}, "spec": {"nodeName": "a"}}
    return Pod({**body, "status": status}, 1, "pytorch")


def test_a_worker_outwaits_a_master_that_pulls_its_image():
    spec = JobSpec("pvc://models/checkpoints/a", command=["a"])
    job = jobs.build(PyTorchJob(), Request("a", spec, num_nodes=2), ClusterFacts(), "a-0")[0]
    # Only then does the kubelet run a failed init container again.
    assert job["spec"]["pytorchReplicaSpecs"]["Worker"]["restartPolicy"] == "OnFailure"
    assert not PyTorchJob().retries_pods(job)
    assert pending_reasons.explain([worker("Pending")], 1, [], "the operator").is_routine


def test_a_manifests_worker_that_gave_up_on_its_master_restarts_the_job():
    health = DisruptionTracker()
    health.observe([worker("Failed")])
    assert_names(health.disruption, "node 1", "master", "OnFailure")


def test_a_job_that_gives_up_after_a_rank_has_finished_is_not_restarted():
    lost = Failure(1, 1, 0, rank=1, evidence="RuntimeError: Connection closed by peer")
    state = State(Phase.DISRUPTED, Reason("the pod of node 0 was deleted"), earlier_failures=[lost])
    output = JobOutput(write=lambda line: pytest.fail(f"It shows {line}"))
    output.lines("node 0", [f"{FINISHED_MARK}0"])
    steps = dict.fromkeys(["start", "stop"], lambda *_: None)
    backend = SimpleNamespace(
        name="a", output=output, usage=LimitUsage(), state=lambda: state, **steps
    )
    with refused(JobFailed, "rank 0 on node 0", "finished"):
        lifecycle.run(backend, Limits())


@pytest.mark.parametrize(
    ("own", "towards", "given", "expected"),
    [
        ("127.0.1.1", "10.0.0.7", {}, {"GLOO_SOCKET_IFNAME": "eth1"}),
        ("10.0.0.7", "10.0.0.7", {}, {}),
        ("127.0.1.1", "127.0.0.1", {}, {}),
        ("127.0.1.1", "10.0.0.7", {"GLOO_SOCKET_IFNAME": "ib0"}, {}),
        ("127.0.1.1", "10.0.0.7", {"LOCAL_WORLD_SIZE": "2"}, {}),
    ],
    ids=["hostNetwork", "a pod", "a laptop", "given", "one node"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="pods run on Linux")
def test_gloo_is_kept_off_loopback(own, towards, given, expected, monkeypatch):
    assert gloo_interface.interface_of(gloo_interface.source_address("127.0.0.1")) == "lo"
    monkeypatch.setattr("socket.gethostbyname", lambda _: own)
    monkeypatch.setattr(gloo_interface, "source_address", lambda _: towards)
    monkeypatch.setattr(gloo_interface, "interface_of", {"10.0.0.7": "eth1"}.get)
    assert gloo_interface.for_gloo({"WORLD_SIZE": "2", "MASTER_ADDR": "a", **given}) == expected


@pytest.mark.process
def test_a_rank_that_finishes_early_is_named(tmp_path):
    body = """
    def work():
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(3 + dist.get_rank()):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    @dsl.pipeline
    def uneven():
        train(code=work, num_nodes=2)
    """
    log = cli("run", pipeline_file(tmp_path, body), cwd=tmp_path, status=1).stderr
    assert_error(log, "rank 0 on node 0", "finished")

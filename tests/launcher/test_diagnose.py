"""What a failed rank printed, and what the verdict makes of it. The GPU texts are torch's own."""

import pytest

from helpers import cli, pipeline_file
from kfp_trainjob.contract.errors import JobFailed
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher.diagnose import explain
from kfp_trainjob.launcher.state import Phase, State
from messages import LOST_PEER, OWN_ERROR, assert_error, assert_names, names

CUDA = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NCCL = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, "
    "Timeout(ms)=600000) ran for 600041 milliseconds before timing out."
)


@pytest.mark.parametrize(
    ("evidence", "exit_code", "meaning"),
    [
        (CUDA, 1, "GPU"),
        (NCCL, -6, "NCCL_DEBUG=INFO"),
        (f"{CUDA}\nretrying\n{NCCL}", -6, "NCCL_DEBUG=INFO"),
        ("terminate called without an active exception", -6, "destroy_process_group()"),
        ("", -9, "resources_per_node"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'a/b.csv'", 1, "code="),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/b.csv'", 1, OWN_ERROR),
        ("ValueError: out of range", 1, OWN_ERROR),
        ("RuntimeError: Connection closed by peer", 1, LOST_PEER),
    ],
)
def test_the_verdict_claims_what_the_evidence_shows(evidence, exit_code, meaning):
    failure = Failure(0, exit_code, 0, rank=0, evidence=evidence)
    error = explain("job", State(Phase.FAILED, failures=[failure]))
    assert isinstance(error, JobFailed)
    assert_names(error.fix, meaning)
    assert not names(error.fix, "OOMKilled")  # Only Kubernetes can report that.
    assert error.evidence == evidence


@pytest.mark.process
def test_a_real_collective_timeout(tmp_path):
    body = """
    def work():
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(1), group=group)

    @dsl.pipeline
    def stuck():
        train(code=work, num_nodes=2)
    """
    log = cli("run", pipeline_file(tmp_path, body), cwd=tmp_path, status=1).stderr
    assert_error(log, "rank 0", "node 0", "code 1", "NCCL_DEBUG=INFO")


@pytest.mark.process
def test_the_timeout_holds_on_a_laptop_too(tmp_path):
    body = """
    @dsl.pipeline
    def slow():
        train(command=["sleep", "600"], timeout=1)
    """
    log = cli("run", pipeline_file(tmp_path, body), cwd=tmp_path, status=1).stderr
    assert_error(log, "timeout", "1 s")

"""The Checkpointer in plain scripts under real torchrun, with no pipeline."""

import os
import re
import signal
import sys

import pytest
import torch

from helpers import pipeline_file, run_json, write
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import series
from messages import assert_names, lines_with, resharded
from testbed.servers import free_ports

pytestmark = pytest.mark.process

NET = """
    import torch

    def net():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))

    def data():
        inputs = torch.rand(6, 4, generator=torch.Generator().manual_seed(1))
        return inputs, (inputs[:, 0] > 0.5).long()
"""
SHARDED = """
    import os, sys, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from kfp_trainjob.trainer import Checkpointer
    from net import data, net

    def steps(model, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(data()[0]), data()[1]).backward()
            optimizer.step()

    model, plain = net(), net()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        fully_shard(model[0])
        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    checkpointer = Checkpointer("series", state={"model": model, "optimizer": optimizer})
    step = checkpointer.restore() or 0
    steps(model, optimizer, 2)
    steps(plain, torch.optim.Adam(plain.parameters(), lr=0.1), step + 2)
    for own, expected in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(own.full_tensor() if "RANK" in os.environ else own, expected)
    print("right at step", step + 2)
    if not step:
        checkpointer.save(step=2)
    if "RANK" in os.environ:
        dist.destroy_process_group()  # With the save still under way.
"""


@pytest.fixture
def torchrun(start):
    def torchrun(ranks, script):
        address = ["--master-addr", "127.0.0.1", "--master-port", free_ports(1)[0]]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        return start(*command, *address, script, env=env)

    return torchrun


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot shard on the CPU")
def test_two_fsdp_ranks_save_and_one_and_three_processes_go_on(torchrun, start, tmp_path):
    write(tmp_path, "net.py", NET)
    script = write(tmp_path, "sharded.py", SHARDED)
    torchrun(2, script).finish(0)
    (folder,) = (tmp_path / "series").glob("step-*")
    assert len(list(folder.glob("model.rank-*"))) == len(list(folder.glob("optimizer.*"))) == 2

    assert_names(start(sys.executable, script).finish(0), resharded(2))
    assert torchrun(3, script).finish(0).count("right at step") == 3

    body = f"""
    @dsl.pipeline
    def p() -> float:
        given = dict(checkpoint={str(folder)!r}, code="net.py", model="net:net")
        export(**given, input_shape=[4], formats=["safetensors"])
        return evaluate(**given, data="net:data", score="loss").outputs["score"]
    """
    scope = {}
    exec((tmp_path / "net.py").read_text(), scope)
    model, (inputs, targets) = scope["net"](), scope["data"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(inputs), targets)).backward()
        optimizer.step()
    assert run_json(pipeline_file(tmp_path, body), cwd=tmp_path)["Output"] == pytest.approx(
        loss.item()
    )
    assert list(tmp_path.glob("kfp-trainjob-runs/exports/*/model.safetensors"))


ENDLESS = """
    import os, torch, torch.distributed as dist
    from kfp_trainjob.trainer import Checkpointer, ResumableLoader

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loader = ResumableLoader([1.0] * 9, 1, epochs=10**6, workers=1)
    checkpointer = Checkpointer("series", state={"model": model, "data": loader})
    own = torch.utils.data.DataLoader(range(10**9), num_workers=1)
    try:
        for step, (batch, _) in enumerate(zip(loader, own), 1):
            model(batch.float()).backward()
            checkpointer.step(step)
            if step == 5:
                os.write(1, f"group {os.getpgrp()}\\n".encode())
    except SystemExit as exit:
        os.write(1, f"exit {exit.code} at {step}\\n".encode())
"""


def test_sigterm_to_one_rank_and_its_workers_stops_all_at_one_step(torchrun, tmp_path):
    running = torchrun(2, write(tmp_path, "endless.py", ENDLESS))
    running.expect("group ", times=2)
    os.killpg(int(re.search(r"group (\d+)", running.log)[1]), signal.SIGTERM)
    log = running.finish(0)
    (entry,) = series.entries(open_store(tmp_path / "series"))
    assert log.count(f"exit 75 at {entry.step}\n") == 2


def test_closing_straight_after_a_call_never_hangs(torchrun, tmp_path):
    script = """
        import torch.distributed as dist
        from kfp_trainjob.trainer.checkpoint.collectives import Collectives

        dist.init_process_group("gloo")
        for _ in range(100):
            peers = Collectives()
            assert peers.all_max(peers.rank) == [1]
            peers.close()
        print("closed")
        dist.destroy_process_group()
    """
    assert torchrun(2, write(tmp_path, "many.py", script)).finish(0, 60).count("closed") == 2


def test_ranks_that_hold_different_models_or_folders_are_refused(torchrun, tmp_path):
    script = """
        import torch, torch.distributed as dist
        from kfp_trainjob.trainer import Checkpointer

        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        for folder in ("shared", f"own-{dist.get_rank()}"):
            try:
                Checkpointer(folder, state={"model": torch.nn.Linear(2, 2)}).save(1)
            except Exception as error:
                print(f"{folder[:3]} {type(error).__name__}: {error}\\n", end="")
        dist.destroy_process_group()
    """
    log = torchrun(2, write(tmp_path, "odd.py", script)).finish(0)
    assert len(lines_with(log, "sha UsageError:", "'model'", "DDP")) == 2
    assert len(lines_with(log, "own UsageError:", "own-1", "S3")) == 2

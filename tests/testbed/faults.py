"""One seeded fault against a training that saves, and the check of what it leaves."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from kfp_trainjob import Error
from kfp_trainjob.storage.backends import s3_transfer
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import series
from kfp_trainjob.trainer import Checkpointer
from kfp_trainjob.trainer.checkpoint.tensors import staging
from messages import FREE_SPACE
from testbed.s3proxy import CUT_REPLY, S3Proxy
from testbed.web import HANG_UP, LOSE_REPLY

ON_FOLDER = ["kill", "rank", "flip", "missing", "truncated", "full"]
ON_S3 = [*ON_FOLDER, "503", "dropped"]
_SIZES, _BYTES = (1_500_000, 400_000, 7), 7_600_000

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "kfp_trainjob.trainer.checkpointer", "boto3"])


def weights_at(step):
    generator = torch.Generator().manual_seed(step)
    return torch.nn.ParameterList(torch.rand(size, generator=generator) for size in _SIZES)


def _train(uri, variables, folder, rank, ranks, fault, share):
    """Saves steps 1 and 2 in peace, and then 3. `share` says how far into that the fault comes."""
    os.environ.clear()
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    if fault == "full":
        _enter_own_mounts()
    torch.set_num_threads(1)
    # Small, so that a save has several files and a multipart upload.
    staging.PART_BYTES = s3_transfer.PART_BYTES = 5 * 2**20
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
    model = weights_at(0)
    checkpointer, took = Checkpointer(uri, {"model": model}, keep=2), 0
    for step in (1, 2, 3):
        model.load_state_dict(weights_at(step).state_dict())
        if step == 3 and fault == "kill":
            threading.Timer(share * took, os.kill, [os.getpid(), signal.SIGKILL]).start()
        began, is_full = time.monotonic(), step == 3 and fault == "full"
        with _small_disk(uri, share) if is_full else contextlib.nullcontext():
            try:
                checkpointer.save(step)
                checkpointer.wait()
            except (Error, RuntimeError) as error:
                Path(folder, "error").write_text(str(error))
                return
        took = time.monotonic() - began
        Path(folder, f"committed-{step}").touch()


def _enter_own_mounts():
    """A namespace of this process alone."""
    ids = {"uid_map": f"0 {os.getuid()} 1", "setgroups": "deny", "gid_map": f"0 {os.getgid()} 1"}
    assert ctypes.CDLL(None).unshare(0x10000000 | 0x00020000) == 0
    for name, text in ids.items():
        Path("/proc/self", name).write_text(text)


@contextlib.contextmanager
def _small_disk(folder, share):
    """A real file system, with room for a share of one more checkpoint."""
    libc, copy = ctypes.CDLL(None), f"{folder}.copy"
    shutil.move(folder, copy)
    os.mkdir(folder)
    size = int((2 + 0.9 * share) * _BYTES) + 200_000
    assert libc.mount(b"tmpfs", folder.encode(), b"tmpfs", 0, f"size={size}".encode()) == 0
    shutil.copytree(copy, folder, dirs_exist_ok=True)
    try:
        yield
    finally:
        shutil.copytree(folder, f"{folder}.after")
        assert libc.umount(folder.encode()) == 0
        shutil.copytree(f"{folder}.after", folder, dirs_exist_ok=True)


def _spoiler(fault, chance):
    def spoil(method, path):
        if fault == "full":
            is_third = method == "PUT" and "step-000000003-g1" in path
            return 507 if is_third and ("manifest" in path or chance.random() < 0.3) else None
        choices = {"503": [503], "dropped": [HANG_UP, LOSE_REPLY, CUT_REPLY]}.get(fault)
        return chance.choice(choices) if choices and chance.random() < 0.25 else None

    return spoil


def _damage(uri, fault, chance):
    store = open_store(uri)
    newest = store.under(series.entries(store)[0].name)
    name = chance.choice(newest.walk())
    content = bytearray(newest.read(name, 2**30))
    at = chance.randrange(len(content) - 1)
    if fault == "missing":
        newest.delete(name)
    elif fault == "truncated":
        newest.write(name, bytes(content[:at]))
    else:
        content[at] ^= 0x10
        newest.write(name, bytes(content))


def run(fault, seed, folder, server=None):
    """Asserts that what is restored is right, and no older than it has to be. Returns its step."""
    chance, uri = random.Random(seed), str(folder / "series")
    with contextlib.ExitStack() as stack:
        if server:
            proxy = stack.enter_context(contextlib.closing(S3Proxy(server)))
            proxy.spoil, uri = _spoiler(fault, chance), server.new_uri()
            os.environ.update(server.env, AWS_ENDPOINT_URL=proxy.endpoint)
        ranks, share = 2 if fault == "rank" else 1, chance.random()
        own = {"rank": "kill", "full": None if server else "full"}.get(fault, fault)
        victim, processes = chance.randrange(ranks), []
        for rank in range(ranks):
            arguments = (
                uri,
                dict(os.environ),
                folder,
                rank,
                ranks,
                own if rank == victim else None,
            )
            processes.append(_PROCESSES.Process(target=_train, args=(*arguments, share)))
            processes[-1].start()
            stack.callback(processes[-1].kill)
        for process in processes:
            process.join(120)
            assert process.exitcode is not None, "a rank hangs"

        committed = max(int(path.name[-1]) for path in folder.glob("committed-*"))
        allowed = {committed, 3} if fault in ("kill", "rank") else {3}
        if fault in ("flip", "missing", "truncated"):
            _damage(uri, fault, chance)
            allowed = {2}
        elif fault == "full":
            assert FREE_SPACE.search((folder / "error").read_text())
            allowed = {2}
        model = weights_at(99)
        with Checkpointer(uri, {"model": model}, keep=1) as checkpointer:
            step = checkpointer.restore()
            assert step in allowed
            assert all(map(torch.equal, model, weights_at(step)))
            checkpointer.save(step + 1)
        store = open_store(uri)
        assert [entry.step for entry in series.entries(store)] == [step + 1]
        assert not [name for name in store.walk() if ".partial-" in name]
    return step

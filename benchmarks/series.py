"""Many checkpoints on S3, and a checkpoint of many ranks: `make bench-series`.

Usage: series.py [many] [ranks]
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import measure
from kfp_trainjob.client.cli.main import main
from kfp_trainjob.contract.checkpoint_manifest import MAX_MANIFEST_BYTES, File, Manifest
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer import Checkpointer
from kfp_trainjob.trainer.checkpoint import stateful
from kfp_trainjob.trainer.checkpoint.tensors import staging
from measure import in_turns, report, timed
from testbed.s3proxy import S3Proxy
from testbed.servers import S3

RANKS = 4096


def filled(uri: str, count: int) -> str:
    """The newest is whole. The others have their manifests, which is all that a listing reads."""
    with Checkpointer(uri, {"model": nn.Linear(2, 2)}) as checkpointer:
        checkpointer.save(count)
    store, manifest = open_store(uri), Committed.open(uri).manifest
    folders = [store.under(series.Entry(1, step).name) for step in range(1, count)]
    parallel.each(lambda folder: commit_protocol.commit(folder, manifest), folders, threads=16)
    return uri


def listing(uri: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["checkpoints", "list", uri]) == 0


def resuming(uri: str) -> None:
    with Checkpointer(uri, {"model": nn.Linear(2, 2)}) as checkpointer:
        assert checkpointer.restore()


def many(folder: Path) -> None:
    server = S3(folder, "minio")
    try:
        os.environ.update(server.env)
        uris = [filled(server.new_uri(), count) for count in (10_000, 1_000)]
        for action in (listing, resuming):
            compare(action, uris, server)
    finally:
        server.stop()


def compare(action: Callable[[str], None], uris: list[str], server: S3) -> None:
    what = f"{action.__name__} among 10,000, against 1,000"
    sides = {uri: lambda uri=uri: timed(lambda: action(uri)) for uri in uris}
    report(f"Seconds for {what}", *in_turns(sides, 3).values(), at_most=10)
    requests = []
    for uri in uris:  # Apart, since the proxy that counts them is slow.
        with contextlib.closing(S3Proxy(server)) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            action(uri)
            os.environ.update(server.env)
        requests.append([path for _, path in proxy.requests])
    report("Its requests", *([len(paths)] for paths in requests), at_most=10)
    print("Manifests read:", *(sum("manifest.json" in p for p in paths) for paths in requests))


def ranks(folder: Path) -> None:
    """Each rank's files are those that it would stage. Nothing is communicated."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    with Checkpointer(folder / "one", state) as checkpointer:
        checkpointer.save(1)
    details = Committed.open(folder / "one").manifest.details
    state[stateful.RANDOM] = stateful.RandomState()
    replicated = [
        name for rank in range(RANKS) for name in staging.StagingBuffers(rank, RANKS).fill(state)
    ]
    # FSDP adds a part for each 128 MiB of a rank's shard: here 1 GiB, and 4 TiB in all.
    parts = [("model", n) for n in range(3)] + [("optimizer", n) for n in range(5)]
    sharded = [series.part_name(key, rank, n) for rank in range(RANKS) for key, n in parts]
    for kind, names in (("DDP", replicated), ("FSDP", [*replicated, *sharded])):
        files = dict.fromkeys(names, File(staging.PART_BYTES, "0" * 64))
        content = Manifest("checkpoint", files, details).dumps()
        seconds = timed(lambda content=content: Manifest.loads(content, ""))
        print(
            f"The manifest of {RANKS:,} ranks with {kind}: {len(files):,} files, "
            f"{len(content) / 1e6:.2f} MB of at most {MAX_MANIFEST_BYTES / 1e6:.0f}, "
            f"verified in {seconds:.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        measure.main(many, ranks, folder=Path(scratch))

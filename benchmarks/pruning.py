"""Prunes a storage of 300 runs and one of 3,000, as `checkpoints prune --older-than` does."""

import contextlib
import io
import statistics
import tempfile
import time
from unittest import mock

from kfp_trainjob.client.cli.main import main
from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.manifest_details import Details, Provenance, Source
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.storage.registry.aliases import Alias, Move

SIZES, TURNS = (300, 3000), 3


def put(store, kind, **details):
    files = commit_protocol.publish(store, {"rank-00000.json": memoryview(store.uri.encode())})
    made = checkpoint_manifest.Manifest(
        kind, files, Details(created="2020-01-01T00:00:00+00:00", **details)
    )
    commit_protocol.commit(store, made)
    return commit_protocol.Committed(store, made)


def fill(storage, runs):
    """Each run has a save, a checkpoint and an export, and starts from the last promoted one."""
    alias, parent = Alias.named(storage, "production"), None
    for run in range(runs):
        job, made = storage.under(f"checkpoints/train-{run}"), Provenance(parent=parent)
        put(job.under("steps/step-000000001-g1"), "checkpoint", provenance=made)
        final = put(job.under("final"), "checkpoint", provenance=made)
        source = Source(uri=final.store.uri, digest=final.manifest.digest)
        export = put(storage.under(f"exports/export-{run}"), "export", source=source)
        if run % 3 == 0:
            move = Move(model=alias.target(export.reference), previous=run // 3 or None)
            alias.add(alias.read(run // 3), move)
            parent = final.reference


def measure(runs):
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch("os.fsync"):  # Only the pruning is measured.
            fill(open_store(folder), runs)
        began, cpu = time.perf_counter(), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()) as said:
            assert main(["checkpoints", "prune", folder, "--older-than", "30d"]) == 0
        assert said.getvalue().count("\n") > 2 * runs - 30
        return time.perf_counter() - began, time.process_time() - cpu


if __name__ == "__main__":
    measure(30)  # The first call imports.
    turns = [[measure(runs) for runs in SIZES] for _ in range(TURNS)]
    for index, name in enumerate(("Seconds", "CPU seconds")):
        small, large = (statistics.median(turn[size][index] for turn in turns) for size in (0, 1))
        ratio = f"{large:.2f} / {small:.2f} = {large / small:.1f}"
        print(f"{name} to prune 3,000 runs, against 300: {ratio} (at most 11)")

"""Commits what a job wrote whose pods did not run our bootstrap."""

import tempfile
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.contract import layout, records
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.contract.records import File, Manifest
from kfp_trainjob.storage import checkpoints
from kfp_trainjob.storage.store import open_store
from kfp_trainjob.trainer import gather, provenance


def commit(spec: JobSpec, code: Path | None) -> None:
    job, written = open_store(spec.folder), open_store(spec.output_uri)
    final = job.under(layout.FINAL)
    if checkpoints.read_manifest(final):
        return
    entries: dict[str, File] = {}
    if folder := written.local_path(""):
        entries = checkpoints.publish(final, dict(gather.files_under(folder)))
    for name in () if folder else written.walk():
        with tempfile.TemporaryDirectory() as scratch:  # One at a time, for a pod's small disk.
            written.fetch(name, Path(scratch))
            entries |= checkpoints.publish(final, dict(gather.files_under(Path(scratch))))
    if code:
        entries |= checkpoints.publish(final, {records.CODE: code})
    details = provenance.describe(spec, code)
    # Those of this process say nothing of the job.
    made = replace(details.provenance, versions={}, hardware={}, image=None)
    details = replace(details, created=records.now(), provenance=made)
    gather.conclude(job, final, Manifest("checkpoint", entries, details))

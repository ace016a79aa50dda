"""Commits what a job wrote whose pods did not run our bootstrap."""

import tempfile
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.contract import layout, records
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.contract.records import File, Manifest
from kfp_trainjob.storage import checkpoints
from kfp_trainjob.storage.store import open_store
from kfp_trainjob.trainer import gather, job_files, provenance


def commit(spec: JobSpec, code: Path | None) -> None:
    job, written = open_store(spec.folder), open_store(spec.output_uri)
    final = job.under(layout.FINAL)
    if checkpoints.read_manifest(final):
        return
    entries: dict[str, File] = {}
    # Nothing is linked, since a pod that is still stopping may have a file open.
    if folder := written.local_path(""):
        job_files.check_count(files := job_files.in_output(folder))
        entries = job_files.publish(final, files)
    else:
        job_files.check_count(names := written.walk())
        for name, stored in job_files.renamed(names).items():
            with tempfile.TemporaryDirectory() as scratch:  # One at a time, for a pod's small disk.
                if path := written.fetch(name, Path(scratch)):
                    entries |= checkpoints.publish(final, {stored: path})
    if code:
        entries |= checkpoints.publish(final, {records.CODE: code})
    details = provenance.describe(spec, code)
    # Those of this process say nothing of the job.
    made = replace(details.provenance, versions={}, hardware={}, image=None)
    details = replace(details, created=records.now(), provenance=made)
    gather.conclude(job, final, Manifest("checkpoint", entries, details))

"""What a node tells the Checkpointer in its ranks about the job."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import Details
from kfp_trainjob.trainer.node.output import working_folder


@dataclass(frozen=True)
class JobContext:
    series_uri: str
    every: int | str
    keep: int
    identity: dict[str, Any]
    details: Details  # For each manifest.
    code: str  # The bundle's path, if there is one.
    code_folder: str  # Where it is unpacked.
    expected_data: dict[str, str] = field(default_factory=dict)  # For `reproduce`.

    @property
    def folder(self) -> str:
        return self.series_uri.rpartition("/")[0]

    def publish(self, work: Path) -> None:
        fields = {**vars(self), "details": self.details.to_json()}
        (work / "surroundings.json").write_text(json.dumps(fields))
        os.environ[env.JOB_FILE] = str(work / "surroundings.json")


def job() -> JobContext | None:
    if not (path := os.environ.get(env.JOB_FILE)):
        return None
    fields = json.loads(Path(path).read_text())
    return JobContext(**{**fields, "details": Details.from_json(fields["details"])})


def location(uri: str | os.PathLike[str] | None, job: JobContext | None) -> str:
    if uri is None and job is None:
        raise UsageError(
            "Checkpointer has no location, and this is no job of a pipeline.",
            fix='Give a folder or an s3:// URI, as in Checkpointer("checkpoints", state=...).',
        )
    given = None if uri is None else uris.parse(uri)
    if job is None:
        return str(given)
    # These are each node's own, and the working folder ends with the attempt.
    if given is None or given.path == os.environ[env.OUTPUT_DIR]:
        return job.series_uri
    if given.scheme == "folder":
        above = job.code_folder and str(working_folder.around(Path(job.code_folder)))
        for own in filter(None, (os.environ[env.OUTPUT_DIR], job.code_folder, above)):
            if (path := Path(given.path).resolve()).is_relative_to(Path(own).resolve()):
                return "-".join([job.series_uri, *path.relative_to(Path(own).resolve()).parts])
    return str(given)


def grace_seconds() -> int | None:
    """How long this process has after SIGTERM, where that is known."""
    by_torchrun = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    seconds = os.environ.get(env.GRACE_SECONDS) or (
        "TORCHELASTIC_RUN_ID" in os.environ and by_torchrun
    )
    return int(seconds) if seconds else None


def record_exit_reason(**why: Any) -> None:
    """Why this rank ends, for its node's report, in place of a traceback through our code."""
    if folder := os.environ.get(env.FAILURES_DIR):
        Path(folder, f"{os.environ.get('RANK')}.why").write_text(json.dumps(why))

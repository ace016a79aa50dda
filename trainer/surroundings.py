"""What a node tells the Checkpointer in its ranks about the job."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env


@dataclass(frozen=True)
class Job:
    series_uri: str
    every: int | str
    keep: int
    identity: dict[str, Any]
    details: dict[str, Any]  # For each manifest.
    code: str  # The bundle's path, if there is one.
    code_folder: str  # Where it is unpacked.

    def publish(self, work: Path) -> None:
        (work / "surroundings.json").write_text(json.dumps(asdict(self)))
        os.environ[env.JOB_FILE] = str(work / "surroundings.json")


def job() -> Job | None:
    path = os.environ.get(env.JOB_FILE)
    return Job(**json.loads(Path(path).read_text())) if path else None


def grace_seconds() -> int | None:
    """How long this process has after SIGTERM, where that is known."""
    by_torchrun = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    seconds = os.environ.get(env.GRACE_SECONDS) or (
        "TORCHELASTIC_RUN_ID" in os.environ and by_torchrun
    )
    return int(seconds) if seconds else None


def leave_word(**why: Any) -> None:
    """Why this rank ends, for its node's report, in place of a traceback through our code."""
    if folder := os.environ.get(env.FAILURES_DIR):
        Path(folder, f"{os.environ.get('RANK')}.why").write_text(json.dumps(why))

"""Where things are in a storage. docs/formats.md draws the tree."""

import re
from dataclasses import dataclass

# The folders at the top.
CHECKPOINTS = "checkpoints"
EXPORTS = "exports"
ALIASES = "aliases"
RETRAININGS = "retrain"
RUNS = "runs"
CACHE = "cache"
MARKS = f"{ALIASES}/.marks"

# In a job's folder, which is CHECKPOINTS/KEY.
FINAL = "final"
SERIES = "steps"
WORK = "work"
TENSORBOARD = "tensorboard"
STARTED_AS = f"{WORK}/identity.json"
OTHER_DATA = f"{WORK}/other-data.json"
SHARED = f"{WORK}/shared"
MANIFEST_OUTPUT = f"{WORK}/output"  # What the pods of a user's manifest write.

# In a series, and in a node's own folder.
CLAIMS = "claims"

_RESULT = re.compile(
    rf"(?P<storage>.*)/(?P<path>{EXPORTS}/[^/]+|(?P<job>{CHECKPOINTS}/[^/]+)/[^/]+(/[^/]+)?)"
)


def node_output(node: int) -> str:
    return f"{WORK}/node-{node}"


def node_own(node: int) -> str:
    return f"{WORK}/node-{node}.own"


def node_note(node: int) -> str:
    return f"{WORK}/node-{node}.json"


def parent_note(node: int) -> str:
    return f"{node_own(node)}/parent.json"


def is_series(name: str) -> bool:
    """Whether a folder of a job holds saves. A job with several Checkpointers has several."""
    return name == SERIES or name.startswith(f"{SERIES}-")


def storage_of_job(uri: str) -> str:
    return uri.rpartition(f"/{CHECKPOINTS}/")[0]


@dataclass(frozen=True)
class Position:
    """Where an export, a job's checkpoint, a series or one of its saves is in its storage."""

    storage: str  # A URI.
    path: str  # Relative to the storage, so it stays the same when the storage moves.
    job: str | None  # The job's folder, also relative.


def locate(uri: str) -> Position | None:
    """Return None for what is outside any storage, such as the series of a plain script."""
    match = _RESULT.fullmatch(uri)
    return Position(match["storage"], match["path"], match["job"]) if match else None

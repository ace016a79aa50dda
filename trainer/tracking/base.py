"""What the uploader process is asked to track, and what a tracker does with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

# The files of the uploader's folder.
REQUEST_FILE, EVENTS_FILE = "request.json", "events.jsonl"


@dataclass(frozen=True)
class TrackedRun:
    job: str  # The URI of the job's folder.
    in_pod: bool
    pip_index: str
    mlflow: dict[str, str] = field(default_factory=dict)
    tensorboard: bool = False
    params: dict[str, object] | None = None  # None where a later step adds to a finished run.
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    starts_with_first_metric: bool = False


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class Tracker(Protocol):
    def send(self, points: Sequence[Point], status: str | None) -> None:
        """`status` is None until the last call. It is then MLflow's word for the end, or empty."""

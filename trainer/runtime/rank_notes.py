"""The files through which a node's ranks tell its supervisor how they are doing."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kfp_trainjob.contract import env
from kfp_trainjob.contract.failure import Failure, first_failure

_FIRST_RANK = "first-rank"


@dataclass(frozen=True)
class ExitReason:
    """Why our own code ends a rank. The node reports this instead of a traceback."""

    message: str
    evidence: str = ""
    bad_input: bool = False
    preempted: bool = False

    def record(self) -> None:
        if notes := RankNotes.of_this_process():
            (notes.folder / f"{os.environ.get('RANK')}.why").write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class RankNotes:
    """A folder with `PID.started`, `PID.listening`, `RANK.why` and `RANK.json`."""

    folder: Path

    @classmethod
    def of_this_process(cls) -> "RankNotes | None":
        folder = os.environ.get(env.FAILURES_DIR)
        return cls(Path(folder)) if folder else None

    @classmethod
    def of_node(cls, work: Path) -> "RankNotes":
        return cls(work / "failures")

    def set_running(self, is_running: bool) -> None:
        self._mark("started", is_running)

    def running(self) -> list[int]:
        """Return the process ids of the rank wrappers that have not exited."""
        return self._pids("started")

    def set_listening(self, is_listening: bool) -> None:
        self._mark("listening", is_listening)

    def listening(self) -> list[int]:
        """Return the ids of the processes that save a checkpoint on SIGTERM."""
        return self._pids("listening")

    def has_exit_reason(self) -> bool:
        return any(self.folder.glob("*.why"))

    def record_failure(self, failure: Failure) -> None:
        stem = self.folder / str(failure.rank)
        with contextlib.suppress(OSError):
            failure = replace(failure, **json.loads(stem.with_suffix(".why").read_text()))
        stem.with_suffix(".new").write_text(failure.dumps())
        stem.with_suffix(".new").replace(stem.with_suffix(".json"))

    def count_failures(self) -> int:
        return len(list(self.folder.glob("*.json")))

    def first_failure(self) -> Failure | None:
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # An elastic job's next round clears them.
                found.append(Failure.loads(path.read_text()))
        return first_failure(filter(None, found))

    def begin_round(self, *, has_first_rank: bool) -> None:
        """Forget the failures that a node caused by leaving an elastic job, which continues."""
        for path in self.folder.iterdir():
            failure = Failure.loads(path.read_text()) if path.suffix == ".json" else None
            if path.suffix != ".started" and (failure is None or failure.is_follower):
                path.unlink(missing_ok=True)
        if has_first_rank:
            (self.folder / _FIRST_RANK).touch()

    def had_first_rank(self) -> bool:
        """Return whether rank 0 was on this node in the last round of an elastic job."""
        return (self.folder / _FIRST_RANK).exists()

    def _mark(self, kind: str, is_set: bool) -> None:
        path = self.folder / f"{os.getpid()}.{kind}"
        if is_set:
            path.touch()
        else:
            path.unlink(missing_ok=True)

    def _pids(self, kind: str) -> list[int]:
        return [int(path.stem) for path in self.folder.glob(f"*.{kind}")]

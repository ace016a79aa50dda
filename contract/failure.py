"""How a node reports why it failed, and which of many reports is the cause."""

import json
import re
import signal
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

# A node that mpirun started reports its failure in a line that begins with this.
REPORT_MARK = "kfp-trainjob report: "
# One of several ranks reports its successful exit in a line that begins with this.
FINISHED_MARK = "kfp-trainjob finished rank: "

# A pod's containers share 12 KiB of termination messages equally. This allows for six.
MAX_REPORT_BYTES = 2000

# What a healthy rank says when another one goes away.
_LOST_PEER = re.compile(
    r"(?i)connection (was likely )?(closed|reset) by (remote )?peer|DistNetworkError"
    r"|ncclRemoteError|remote process exited|gloo.*(broken pipe|read error|connection refused)"
    r"|errors_impl\.UnavailableError|coordination service.*(error|unhealthy)"
)


@dataclass(frozen=True)
class Failure:
    """Why a node failed. A failure of a rank has `rank`, and an error of ours has `message`."""

    node: int
    exit_code: int  # Negative for a signal.
    time: float
    rank: int | None = None
    message: str = ""
    evidence: str = ""
    bad_input: bool = False
    followed: bool = False  # Known to have failed only because something else did.
    preempted: bool = False  # Stopped by a signal from outside the job, here or on another node.
    out_of_memory: bool = False
    part: str = ""  # What failed, where that is not a node.

    @property
    def lost_peer(self) -> bool:
        return bool(_LOST_PEER.search(self.evidence[-1500:]))

    @property
    def is_follower(self) -> bool:
        return (self.followed or self.preempted or self.lost_peer) and not self.out_of_memory

    @property
    def who(self) -> str:
        node = self.part or f"node {self.node}"
        return node if self.rank is None else f"rank {self.rank} on {node}"

    @property
    def ending(self) -> str:
        if self.exit_code >= 0:
            return f"exited with code {self.exit_code}"
        names = {member.value: member.name for member in signal.Signals}
        name = names.get(-self.exit_code, f"signal {-self.exit_code}")
        return f"was ended by {name} (exit code {128 - self.exit_code})"

    def dumps(self) -> str:
        """Return JSON that fits a termination message, keeping the end of a traceback."""
        failure = self
        while len(text := json.dumps({"failure": asdict(failure)})) > MAX_REPORT_BYTES:
            if len(failure.evidence) > len(failure.message):
                failure = replace(failure, evidence=_shorten(failure.evidence))
            else:
                failure = replace(failure, message=_shorten(failure.message))
        return text

    @classmethod
    def loads(cls, text: str) -> "Failure | None":
        """Return None for other text, since the user's program may write a termination message."""
        try:
            return cls(**json.loads(text)["failure"])
        except (ValueError, TypeError, KeyError):
            return None


def first_failure(failures: Iterable[Failure]) -> Failure | None:
    """Return the root cause. Clocks differ between nodes, so the kind of failure counts first."""
    return min(failures, key=_blame, default=None)


def _blame(failure: Failure) -> tuple[bool, bool, bool, bool, float]:
    kinds = not failure.out_of_memory, failure.is_follower, not failure.preempted, failure.followed
    return *kinds, failure.time


def _shorten(text: str) -> str:
    keep = len(text) * 4 // 5
    return f"{text[: keep // 5]}\n[...]\n{text[-(keep * 4 // 5) :]}"

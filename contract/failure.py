"""How a node reports why it failed, and which of many reports is the cause."""

import json
import re
import signal
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

# Begins the line in which a node that mpirun started reports its failure.
REPORT_MARK = "kfp-trainjob report: "
# Begins the line that says that one of several ranks has exited with success.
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
    """Why a node failed. A rank's own failure has `rank`; ours has `message`."""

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
        """JSON that fits a termination message. The end of a traceback matters most."""
        failure = self
        while len(text := json.dumps({"failure": asdict(failure)})) > MAX_REPORT_BYTES:
            if len(failure.evidence) > len(failure.message):
                failure = replace(failure, evidence=_shorten(failure.evidence))
            else:
                failure = replace(failure, message=_shorten(failure.message))
        return text

    @classmethod
    def loads(cls, text: str) -> "Failure | None":
        """None for anything else: the user's own program may write a termination message."""
        try:
            return cls(**json.loads(text)["failure"])
        except (ValueError, TypeError, KeyError):
            return None


def first_failure(failures: Iterable[Failure]) -> Failure | None:
    """The cause, not its echoes. Clocks differ between nodes, so what was said comes first."""
    return min(failures, key=_blame, default=None)


def _blame(failure: Failure) -> tuple[bool, bool, bool, bool, float]:
    kinds = not failure.out_of_memory, failure.is_follower, not failure.preempted, failure.followed
    return *kinds, failure.time


def _shorten(text: str) -> str:
    keep = len(text) * 4 // 5
    return f"{text[: keep // 5]}\n[...]\n{text[-(keep * 4 // 5) :]}"

"""What a check of a cluster has found."""

import enum
from dataclasses import dataclass


class Level(enum.Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    fix: str = ""
    evidence: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()

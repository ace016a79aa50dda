"""The result of one check of a cluster or of a manifest."""

import enum
from dataclasses import dataclass

# The path of a field in a document: its keys and list indexes.
Where = tuple[str | int, ...]


class Level(str, enum.Enum):
    OK = "ok"
    NOTE = "note"
    SKIPPED = "skipped"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    fix: str = ""
    evidence: str = ""
    # The remaining fields are set only for a finding in a manifest.
    line: int = 0
    where: Where = ()
    is_auto_fixed: bool = False  # `train(manifest=)` corrects it.
    breaks_schema: bool = False  # The document lacks the structure that the other rules rely on.
    is_certain: bool = True  # False if a newer release or a webhook may make the document valid.

    @property
    def field(self) -> str:
        return dotted(self.where)

    def __str__(self) -> str:
        text = f"{self.message} {self.fix}".strip()
        return f"{self.level.value}: {self.field}: {text}" if self.line else text


def dotted(where: Where) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in where)
    return "".join(parts).lstrip(".") or "(top)"

"""Prints rows for people, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def show(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    lines = [[name.upper() for name in columns], *([_cell(r[c]) for c in columns] for r in rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(value)
    return "-" if value in (None, "") else _on_one_line(str(value))


def _on_one_line(text: str) -> str:
    """Spaces are kept, so that a path can be copied."""
    return " ".join(text.replace("\t", " ").splitlines())

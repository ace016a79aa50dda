"""Prints rows as a table, or as JSON."""

import json
from collections.abc import Mapping, Sequence


def show(rows: Sequence[Mapping[str, object]], columns: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    from tabulate import tabulate

    # As a first row, the names get no padding of their own.
    lines = [[name.upper() for name in columns], *([_cell(r[c]) for c in columns] for r in rows)]
    # A run named 1e5 or 007 is text, and the spaces in a path matter to whoever copies it.
    print(tabulate(lines, tablefmt="plain", disable_numparse=True, preserve_whitespace=True))


def _cell(value: object) -> str:
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(value)
    if value in (None, ""):
        return "-"
    # tabulate would draw a rule in place of a row that begins with \x01.
    return " ".join(str(value).replace("\t", " ").replace("\x01", " ").splitlines())

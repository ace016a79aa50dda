"""Reads JSON Lines, or one JSON list of objects, as a table."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.text import tables, text_files
from kfp_trainjob.trainer.data.text.tables import MAX_CELL, Only, Row, Table
from kfp_trainjob.trainer.data.text.text_files import TextFile

MAX_JSON_BYTES = 256 * 2**20


def read(text: TextFile, *, is_list: bool) -> Table:
    def parse(content: str, first_line: int) -> Any:
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise UsageError(
                f"{text.name}, line {line}, is not JSON: {getattr(error, 'msg', error)}.",
                fix="Give one object on each line, or one list of objects.",
            ) from error

    def rows(_: Only) -> Iterator[Row]:
        if is_list:
            whole = parse(text.whole(), 1)
            items = ((f"item {n}", item) for n, item in enumerate(whole, 1))
        else:
            lines = ((n, line.strip()) for n, line in enumerate(text.lines(), 1))
            items = ((f"line {n}", parse(line, n)) for n, line in lines if line)
        for where, item in items:
            if not isinstance(item, dict):
                raise UsageError(f"{text.name}, {where}, is no object.", fix="Name its fields.")
            yield Row(f"{text.name}, {where}", tables.normalize_keys(item))

    if is_list:
        with text_files.binary(text.path, text.name) as file:
            file.seek(MAX_JSON_BYTES)
            if file.read(1):
                limit = f"{MAX_JSON_BYTES >> 20} MiB"
                raise UsageError(f"{text.name} is one list of over {limit}.", fix="Use JSON Lines.")
    # Any row may lack a field, so all of them say what the columns are.
    columns: dict[str, None] = {}
    for row in rows(None):
        columns |= dict.fromkeys(row.cells)
        tables.check_width(len(columns), text.name)
    if not columns:
        raise UsageError(f"{text.name} is empty.", fix="Give one object on each line.")
    return Table(text.name, list(columns), rows, text.encoding)


def is_one_object(path: Path, name: str, encoding: str) -> bool:
    """Return whether a file is a single JSON object, such as a dataset's description."""
    with contextlib.suppress(UsageError, ValueError, RecursionError):
        with text_files.binary(path, name) as file:
            is_small = len(file.read(MAX_CELL + 1)) <= MAX_CELL
        return is_small and isinstance(json.loads(TextFile(path, name, encoding).whole()), dict)
    return False

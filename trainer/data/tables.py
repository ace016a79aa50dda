"""The rows of a CSV, TSV, JSON Lines, JSON or Parquet file, as people save them."""

import collections
import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from kfp_trainjob.contract import bom
from kfp_trainjob.contract.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_CELL, MAX_JSON_BYTES = 2**24, 256 * 2**20
_HEAD_ROWS = 30

Rows = Iterator[tuple[str, dict[str, Any]]]  # Where each is, and its cells by column.
IsHeader = Callable[[Sequence[str]], bool]


def column(name: object) -> str:
    return " ".join(str(name).casefold().replace("_", " ").split())


def keyed(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {column(name): value for name, value in row.items()}


def read(path: Path, is_header: IsHeader) -> Rows:
    """`is_header` tells the columns' names from a title above them."""
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1":
        return _parquet(path)
    if start.startswith((b"PK\3\4", b"\xd0\xcf", b"\x1f\x8b")):
        raise UsageError(f"{path.name} is a workbook, or compressed.", fix="Save it as plain CSV.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    return _json(path) if is_json else _delimited(path, is_header)


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_wide = bom.is_wide(file.read(2))
    for encoding in ["utf-16"] if is_wide else ["utf-8-sig", "cp1252"]:
        try:
            with path.open(encoding=encoding) as text:
                while text.read(2**20):
                    pass
        except UnicodeError:
            continue
        return path.open(encoding=encoding)
    raise UsageError(f"{path.name} is not text in a known encoding.", fix="Save it as UTF-8.")


def _delimited(path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(MAX_CELL)
    with _open(path) as file:
        dialect, skipped, names = _layout(file, path, is_header)
        file.seek(0)
        reader, number = csv.reader(file, strict=True, **dialect), 0
        try:
            for number, cells in enumerate(reader, 1):
                if number <= skipped or list(map(column, cells)) == names:
                    continue
                where = f"{path.name}, row {number}"
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise UsageError(
                        f"{where}, has {len(cells)} cells, and the header {len(names)}.",
                        fix=f"Put a text that holds {dialect['delimiter']!r} in double quotes.",
                    )
                if any(cell.strip() for cell in cells):
                    yield where, dict(itertools.zip_longest(names, cells[: len(names)]))
        except csv.Error as error:
            raise UsageError(
                f"{path.name}, row {number + 1}, cannot be read: {error}.",
                fix="Close its quotes, and double each quote inside them.",
            ) from error


def _layout(file: TextIO, path: Path, is_header: IsHeader) -> tuple[dict[str, Any], int, list[str]]:
    """The csv module's settings, the header's row, and the columns."""
    head = file.read(2**16)
    options = []
    for delimiter in "\t,;|":
        found = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        rows = [list(map(column, row)) for row in itertools.islice(found, _HEAD_ROWS)]
        widths = collections.Counter(len(row) for row in rows if len(row) > 1).most_common(1)
        width, agreeing = widths[0] if widths else (1, 0)
        usual = next((i for i, row in enumerate(rows) if len(row) == width and any(row)), None)
        named = next((i for i, row in enumerate(rows) if is_header(row)), None)
        if (index := usual if named is None else named) is not None:
            options.append((named is not None, agreeing, delimiter, index + 1, rows[index]))
    if not options:
        raise UsageError(f"{path.name} is empty.", fix="Give a table with a header row.")
    _, _, delimiter, number, names = max(options, key=lambda option: option[:2])
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path.name} has the column {twice[0]} twice.", fix="Rename one.")
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    if delimiter == "\t":  # Many such files quote nothing, and their texts hold quotes.
        file.seek(0)
        try:
            collections.deque(csv.reader(file, strict=True, **dialect), maxlen=0)
        except csv.Error:
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect, number, names


def _json(path: Path) -> Rows:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{path.name}, line {first_line + getattr(error, 'lineno', 1) - 1}, is not JSON: "
                f"{getattr(error, 'msg', error)}.",
                fix="Give one object on each line, or one list of objects.",
            ) from error

    with _open(path) as file:
        is_list = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_list and path.stat().st_size > MAX_JSON_BYTES:
            limit = f"{MAX_JSON_BYTES >> 20} MiB"
            raise UsageError(f"{path.name} is one list of over {limit}.", fix="Use JSON Lines.")
        if is_list:
            items = ((f"item {n}", item) for n, item in enumerate(parse(file.read(), 1), 1))
        else:
            lines = ((n, line.strip()) for n, line in enumerate(file, 1))
            items = ((f"line {n}", parse(line, n)) for n, line in lines if line)
        for where, item in items:
            if not isinstance(item, dict):
                raise UsageError(f"{path.name}, {where}, is no object.", fix="Name its fields.")
            yield f"{path.name}, {where}", keyed(item)


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield f"{path.name}, row {number}", keyed(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"Cannot read {path.name}: {error}", fix="Copy it again.") from error

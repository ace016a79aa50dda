"""Reads CSV and TSV files as people save them, with any delimiter and a title above the header."""

import collections
import contextlib
import csv
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Literal, TypedDict

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.text import tables
from kfp_trainjob.trainer.data.text.tables import MAX_CELL, IsHeader, Only, Row, Table
from kfp_trainjob.trainer.data.text.text_files import TextFile

_HEAD_ROWS, _HEAD_LINES = 30, 300
_DELIMITERS = "\t,;|"


class _Dialect(TypedDict, total=False):
    delimiter: str
    skipinitialspace: bool
    strict: bool
    quoting: Literal[3]  # `csv.QUOTE_NONE`


def read(text: TextFile, is_header: IsHeader, verbatim: bool) -> Table:
    csv.field_size_limit(MAX_CELL)
    delimiter, head = _header(text, is_header)
    names = head[-1]
    dialect: _Dialect = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    width = 0 if verbatim else len(names)
    if delimiter == "\t" and _quotes_nothing(text, dialect, len(head), width):
        dialect["quoting"] = csv.QUOTE_NONE

    def rows(only: Only) -> Iterator[Row]:
        places = {name: i for i, name in enumerate(names) if only is None or name in only}
        source, copy = itertools.tee(text.lines())
        reader, number, taken = csv.reader(source, **dialect), 0, 0
        try:
            for number, cells in enumerate(reader, 1):
                lines = list(itertools.islice(copy, reader.line_num - taken))
                taken = reader.line_num
                if number <= len(head) or _repeats_header(cells, names):
                    continue
                where = f"{text.name}, row {number}"
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise UsageError(
                        f"{where}, has {len(cells)} cells, and the header {len(names)}.",
                        fix=f"Put a text that holds {delimiter!r} in double quotes.",
                    )
                if any(cell.strip() for cell in cells):
                    spanned = filter(str.strip, lines if len(lines) > 1 else ())
                    cut = [line.rstrip("\n").split(delimiter) for line in spanned]
                    could_be_rows = len(cut) > 1 and min(map(len, cut)) >= len(names)
                    named = {n: cells[i] if i < len(cells) else None for n, i in places.items()}
                    yield Row(where, named, cut if could_be_rows else ())
        except csv.Error as error:
            raise UsageError(
                f"{text.name}, row {number + 1}, cannot be read: {error}.",
                fix="Close its quotes, and double each quote inside them. A cell may have "
                f"{MAX_CELL >> 20} Mi characters.",
            ) from error

    return Table(text.name, names, rows, text.encoding, False, sum(map(any, head[:-1])))


def _repeats_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    normalized = map(tables.normalize_name, cells)
    return len(cells) == len(names) and all(map(operator.eq, normalized, names))


def _head(text: TextFile) -> list[str]:
    lines: list[str] = []
    length = 0
    for line in itertools.islice(text.lines(), _HEAD_LINES):
        if not lines:  # Check the width before the cells fill the memory.
            tables.check_width(max(map(line.count, _DELIMITERS)) + 1, text.name)
        lines.append(line)
        if (length := length + len(line)) > MAX_CELL and len(lines) > 2:
            break
    return lines


def _header(text: TextFile, is_header: IsHeader) -> tuple[str, list[list[str]]]:
    """Return the delimiter, and the rows down to the header."""
    head, options = _head(text), []
    for delimiter in _DELIMITERS:
        found, rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True), []
        with contextlib.suppress(csv.Error):  # Reading the rows reports it, with its place.
            for row in itertools.islice(found, _HEAD_ROWS):
                rows.append(list(map(tables.normalize_name, row)))
        widths = collections.Counter(len(row) for row in rows if len(row) > 1).most_common(1)
        width, agreeing = widths[0] if widths else (1, 0)
        usual = next((i for i, row in enumerate(rows) if len(row) == width and any(row)), None)
        named = next((i for i, row in enumerate(rows) if is_header(row)), None)
        if (index := usual if named is None else named) is not None:
            options.append((named is not None, agreeing, delimiter, rows[: index + 1]))
    if not options:
        raise UsageError(f"{text.name} is empty.", fix="Give a table with a header row.")
    _, _, delimiter, rows = max(options, key=lambda option: option[:2])
    if twice := [name for name, n in collections.Counter(rows[-1]).items() if name and n > 1]:
        raise UsageError(
            f"{text.name} has the column {twice[0]} twice.", fix="Rename one of the two columns."
        )
    return delimiter, rows


def _quotes_nothing(text: TextFile, dialect: _Dialect, skipped: int, width: int) -> bool:
    """Detect a TSV file whose quotes are plain text, so that each line is a whole row."""
    reader = csv.reader(text.lines(), **dialect)
    try:
        has_joined_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return True
    lines = filter(str.strip, itertools.islice(text.lines(), skipped, None))
    return has_joined_lines and all(line.count("\t") + 1 == width for line in lines)

"""The rows of a CSV, TSV, JSON Lines, JSON or Parquet file, as people save them."""

import collections
import contextlib
import csv
import itertools
import json
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.text import text_files
from kfp_trainjob.trainer.data.text.text_files import TextFile

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_CELL, MAX_JSON_BYTES = 2**24, 256 * 2**20
MAX_COLUMNS = 1_000_000
_HEAD_ROWS, _HEAD_LINES = 30, 300
_DELIMITERS = "\t,;|"
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**24

IsHeader = Callable[[Sequence[str]], bool]
Only = Collection[str] | None  # The columns to read, or None for all.


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]
    # If it spans lines that could each be a row: those lines, cut at each delimiter.
    lines: Sequence[list[str]] = ()


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    read: Callable[[Only], Iterator[Row]]
    encoding: str = ""
    is_typed: bool = True  # Whether it can tell a null from a string.
    above_header: int = 0  # Rows that are not empty.

    def __post_init__(self) -> None:
        _check_width(len(self.columns), self.name)

    def rows(self, only: Only = None) -> Iterator[Row]:
        """Yield the rows, which may lack the columns that are not in `only`."""
        return self.read(only)


def _check_width(columns: int, name: str) -> None:
    if columns > MAX_COLUMNS:
        raise UsageError(
            f"{name} has over {MAX_COLUMNS:,} columns, which is the limit.",
            fix="Give each example a row of its own, and leave out the columns that are not used.",
        )


def column(name: object) -> str:
    return " ".join(str(name).casefold().replace("_", " ").split())


def keyed(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {column(name): value for name, value in row.items()}


def suffix_of(path: Path) -> str:
    is_compressed = path.suffix.lower() in (".gz", ".bz2", ".xz")
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def read(
    path: Path, name: str, is_header: IsHeader, encoding: str = "", *, verbatim: bool = False
) -> Table:
    """`is_header` tells the columns' names from a title above them.

    With `verbatim`, quotes may join any lines, and a Parquet file's labels stay numbers.
    """
    with text_files.binary(path, name) as file:
        start = file.read(4)
    if start == b"PAR1":
        return _parquet(path, name, verbatim)
    if start in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{name} is a workbook, or an archive.", fix="Save it as CSV.")
    text, suffix = TextFile(path, name, encoding), suffix_of(path)
    first = text.first_character()
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix not in SUFFIXES and first in ("[", "{")):
        return _json(text, is_list=first == "[")
    return _delimited(text, is_header, verbatim)


def _delimited(text: TextFile, is_header: IsHeader, verbatim: bool) -> Table:
    csv.field_size_limit(MAX_CELL)
    delimiter, head = _header(text, is_header)
    names = head[-1]
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    if delimiter == "\t" and _quotes_nothing(
        text, dialect, len(head), 0 if verbatim else len(names)
    ):
        dialect["quoting"] = csv.QUOTE_NONE

    def rows(only: Only) -> Iterator[Row]:
        places = {name: i for i, name in enumerate(names) if only is None or name in only}
        source, copy = itertools.tee(text.lines())
        reader, number, taken = csv.reader(source, **dialect), 0, 0
        try:
            for number, cells in enumerate(reader, 1):
                lines, taken = (
                    list(itertools.islice(copy, reader.line_num - taken)),
                    reader.line_num,
                )
                if number <= len(head) or _repeats(cells, names):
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


def _repeats(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(cells) == len(names) and all(map(operator.eq, map(column, cells), names))


def _head(text: TextFile) -> list[str]:
    lines: list[str] = []
    length = 0
    for line in itertools.islice(text.lines(), _HEAD_LINES):
        if not lines:  # Before its cells fill the memory.
            _check_width(max(map(line.count, _DELIMITERS)) + 1, text.name)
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
                rows.append(list(map(column, row)))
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
        raise UsageError(f"{text.name} has the column {twice[0]} twice.", fix="Rename one.")
    return delimiter, rows


def _quotes_nothing(text: TextFile, dialect: Mapping[str, Any], skipped: int, width: int) -> bool:
    """Many TSV files quote nothing, and have texts with quotes. Then each line is a whole row."""
    reader = csv.reader(text.lines(), **dialect)
    try:
        has_joined_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return True
    lines = filter(str.strip, itertools.islice(text.lines(), skipped, None))
    return has_joined_lines and all(line.count("\t") + 1 == width for line in lines)


def _json(text: TextFile, *, is_list: bool) -> Table:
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
            yield Row(f"{text.name}, {where}", keyed(item))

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
        _check_width(len(columns), text.name)
    if not columns:
        raise UsageError(f"{text.name} is empty.", fix="Give one object on each line.")
    return Table(text.name, list(columns), rows, text.encoding)


def is_one_object(path: Path, name: str, encoding: str) -> bool:
    """Say whether a file is one JSON object, as a data set's description is."""
    with contextlib.suppress(UsageError, ValueError, RecursionError):
        with text_files.binary(path, name) as file:
            is_small = len(file.read(MAX_CELL + 1)) <= MAX_CELL
        return is_small and isinstance(json.loads(TextFile(path, name, encoding).whole()), dict)
    return False


def _parquet(path: Path, name: str, verbatim: bool) -> Table:
    import pyarrow.parquet

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pyarrow.ArrowException, OSError) as error:
            raise UsageError(f"Cannot read {name}: {error}", fix="Copy it again.") from error

    def items(names: list[str]) -> Iterator[dict[str, Any]]:
        with opened() as file:
            if not names:
                yield from ({} for _ in range(file.metadata.num_rows))
                return
            for batch in file.iter_batches(_batch_rows(file.metadata, names), columns=names):
                yield from batch.to_pylist()

    with opened() as file:
        schema = file.schema_arrow
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = {} if verbatim else about.get("info", {}).get("features", {})
    return of_features(name, schema.names, items, features)


def _batch_rows(metadata: Any, names: Collection[str]) -> int:
    """Return how many rows to read at a time, which is fewer where they are long."""
    schema, wanted, rows = metadata.schema, set(names), _BATCH_ROWS
    paths = (schema.column(index).path for index in range(len(schema)))
    leaves = [i for i, path in enumerate(paths) if {path, path.partition(".")[0]} & wanted]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if size := sum(group.column(leaf).total_uncompressed_size for leaf in leaves):
            rows = min(rows, _BATCH_BYTES * max(group.num_rows, 1) // size)
    return max(rows, 1)


def of_features(
    name: str,
    columns: Sequence[str],
    items: Callable[[list[str]], Iterable[dict[str, Any]]],
    features: Mapping[str, Any],
) -> Table:
    """Return a table with the class names that the `datasets` library keeps in its features.

    `items` reads the columns that it is given.
    """
    class_names = {key: names for key in features if (names := _class_names(features[key]))}

    def label(cell: Any, names: list[str]) -> Any:
        if isinstance(cell, list):
            return [label(each, names) for each in cell]
        if not isinstance(cell, int) or cell >= len(names):
            return cell
        return names[cell] if cell >= 0 else None

    def rows(only: Only) -> Iterator[Row]:
        names = [own for own in columns if only is None or column(own) in only]
        for number, item in enumerate(items(names), 1):
            named = {
                key: label(item[key], each) for key, each in class_names.items() if key in item
            }
            yield Row(f"{name}, row {number}", keyed(item | named))

    return Table(name, list(map(column, columns)), rows)


def _class_names(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _class_names(feature[0]) if feature else []
    if not isinstance(feature, dict):
        return []
    is_label = feature.get("_type") == "ClassLabel"
    return list(feature.get("names", [])) if is_label else _class_names(feature.get("feature"))

"""Finds the tables of a data set, each with its split and its columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data import split_names, splits
from kfp_trainjob.trainer.data.sources import Listing
from kfp_trainjob.trainer.data.summary import Summary, printable, some
from kfp_trainjob.trainer.data.text import tables
from kfp_trainjob.trainer.data.text.columns import Choice, Wanted
from kfp_trainjob.trainer.data.text.tables import Table

_SHOWN = 20


@dataclass(frozen=True)
class Source:
    table: Table
    part: int
    choice: Choice


def opened(listing: Listing, wanted: Wanted, encoding: str, summary: Summary) -> list[Table]:
    """Open each file that is a table, whatever its name, and count the others."""
    listing.count_passed_over(summary)
    found = []
    for name, path in listing.files.items():
        is_expected = len(listing.files) == 1 or tables.suffix_of(path) in tables.SUFFIXES
        try:
            table = tables.read(path, printable(name), wanted.is_header, encoding)
        except UsageError as error:
            is_aside = not path.stat().st_size or tables.is_one_object(path, name, encoding)
            if len(listing.files) == 1 or (is_expected and not is_aside):
                raise
            summary.leave_out("file", "not a table", f"{name} ({error.message.rstrip('.')})")
            continue
        # A README may show a few rows, further down.
        if is_expected or (wanted.is_header(table.columns) and not table.above_header):
            found.append(table)
        else:
            summary.leave_out("file", "not a table", name)
    return found


def sources_of(found: Sequence[Table], wanted: Wanted, summary: Summary) -> list[Source]:
    """A table that has no split in its name is for training."""
    usable = [table for table in found if wanted.is_header(table.columns)]
    if not usable:
        wanted.choose(found[0].columns, found[0].name)
    # A column that one table does not use, such as a category, is not another table's label.
    ignored = {
        name
        for table in usable
        for name in set(table.columns) - set(wanted.choose(table.columns, table.name).names)
    }
    chosen = []
    for table in found:
        columns = [name for name in table.columns if name not in ignored]
        if wanted.is_header(columns) or not (reason := _why_unused(table, columns, wanted)):
            chosen.append((table, wanted.choose(columns or table.columns, table.name)))
        else:
            summary.leave_out("row", reason, table.name, sum(1 for _ in table.rows(())))
    parts = split_names.assign([table.name for table, _ in chosen])
    if len(chosen) == 1 and len(found) > 1:  # Alone among the usable ones, it is still a test file.
        parts = split_names.assign([chosen[0][0].name, *(t.name for t in found)])[:1]
    sources = [
        Source(table, part or splits.TRAIN, choice)
        for (table, choice), part in zip(chosen, parts, strict=True)
    ]
    by_width = {len(each.choice.texts): each.table.name for each in sources}
    if len(by_width) > 1:
        raise UsageError(
            f"{by_width[2]} has pairs of texts, and {by_width[1]} has single texts.",
            fix="Give all tables the same columns, or name one with text_column.",
        )
    _describe(sources, summary)
    return sources


def _why_unused(table: Table, columns: Sequence[str], wanted: Wanted) -> str:
    """Return why a table holds no examples. It is empty if the table may well hold some."""
    part = split_names.named(table.name)
    if part == splits.TEST and wanted.texts_among(columns) and not wanted.labels_among(columns):
        return "the test split is unlabelled: it has no column of labels"
    if part is None and tuple(filter(None, columns)) in wanted.texts_among(columns):
        return "in a table with no column of labels"
    has_half = wanted.texts_among(table.columns) or wanted.labels_among(table.columns)
    first = next(table.rows(None if has_half and part is None else ()), None)
    has_words = first and any(" " in str(cell).strip() for cell in first.cells.values())
    if first and (part is not None or (has_half and has_words)):
        return ""
    return "in a table with other columns"


def _describe(sources: Sequence[Source], summary: Summary) -> None:
    for part, purpose in enumerate(splits.PURPOSES):
        own = [each.table for each in sources if each.part == part]
        if names := [f"{t.name} ({t.encoding})" if t.encoding else t.name for t in own]:
            summary.notes.append(f"Given for {purpose}: {some(names, most=_SHOWN)}.")
    lines = []
    for each in sources:
        others = [name for name in each.table.columns if name and name not in each.choice.names]
        lines.append(
            f"Columns used: {some(each.choice.names)}. "
            f"Columns ignored: {some(others, most=_SHOWN) or 'none'}."
        )
        summary.leave_out("line", "above the header", each.table.name, each.table.above_header)
    summary.notes += list(dict.fromkeys(lines))[:_SHOWN]

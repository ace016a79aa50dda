"""Decides which labels name the same class."""

import ast
import collections
import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.summary import Summary, first_few

MAX_CHARS = 1000
# Programs write an empty cell in these ways. "nan" and "NA" are also language and region codes.
_MISSING = ("NaN", "NAN", "#N/A", "#n/a", "<NA>", "null", "NULL", "Null", "nan", "NA")
_CODES = {"nan": "[a-z]{3}", "NA": "[A-Z]{2,4}"}
_MISSING_AMONG_NUMBERS = ("N/A", "n/a", "None", "?", "-")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


def normalize(label: str) -> str:
    """Return the form that all spellings of a label share. `1,000` is not a spelling of `1`."""
    # Only full-width letters are folded. NFKC would also join x² with x2.
    text = re.sub("[\uff00-\uffef]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), label)
    text = " ".join(unicodedata.normalize("NFC", text).split()).lower()
    text = re.sub(r"(?<=\w)\.$", "", text)
    return re.sub(r"^(-?\d+)[.,](0{1,2}|0{4,})$", r"\1", text)


def sort_classes(names: Collection[str]) -> list[str]:
    def place(name: str) -> tuple[bool, int, str, str]:
        text = normalize(name)
        return not text.isdecimal(), int(text) if text.isdecimal() else 0, text, name

    return sorted(names, key=place)


def match(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map class names to known ones, by equal names or else by their only possible spelling."""
    found = {name: name for name in set(names) & set(known)}
    groups: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, each in enumerate((names, known)):
        for name in (name for name in each if name not in found):
            groups[normalize(name)][side].append(name)
    for own, theirs in (group for group in groups.values() if all(group)):
        if len(own) > 1 or len(theirs) > 1:
            raise UsageError(
                f"It is not clear which of the classes {first_few(theirs)} is meant by "
                f"{first_few(own)}.",
                fix="Spell each class in the same way everywhere.",
            )
        found[own[0]] = theirs[0]
    return found


class KnownClasses:
    """Collects classes group by group. Matching a group does not slow down as they grow."""

    def __init__(self) -> None:
        self._alike: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self._alike[normalize(name)].add(name)

    def match(self, names: Collection[str]) -> dict[str, str]:
        return match(names, {each for name in names for each in self._alike[normalize(name)]})


def from_cell(cell: object, where: str) -> str:
    """Return the label in a table's cell, or an empty string if there is none."""
    if isinstance(cell, str) and re.fullmatch(r"\[.{0,1000}\]", cell.strip()):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            cell = ast.literal_eval(cell.strip())  # A list that was saved in a CSV file.
    if isinstance(cell, list) and len(cell) < 2:
        cell = cell[0] if cell else None
    if isinstance(cell, list | dict):
        raise _several_labels(f"{where}, has {str(cell)[:100]} for a label.")
    return "" if cell is None or cell != cell else _checked_label(str(cell).strip(), where)


def _checked_label(label: str, where: str) -> str:
    if len(label) > MAX_CHARS:
        raise UsageError(
            f"{where}, has a label of {len(label):,} characters, and the limit is {MAX_CHARS:,}.",
            fix="Name the column of the classes with label_column.",
        )
    return unicodedata.normalize("NFC", label)


def merge_spellings(
    seen: Mapping[str, int], untyped: Collection[str], summary: Summary
) -> dict[str, str]:
    """Return the class of each spelling, but for those that stand for an empty cell.

    `seen` counts the spellings. `untyped` are those from files that have no null, such as CSV.
    """
    missing = _null_spellings(seen, untyped)
    groups = collections.defaultdict(list)
    for spelling in (spelling for spelling in seen if spelling not in missing):
        groups[normalize(spelling)].append(spelling)
    _check_single(groups)
    classes: dict[str, str] = {}
    for key, spellings in groups.items():
        if len({each for each in spellings if len(each) == 1}) > 1:
            raise UsageError(
                f"It is not clear whether the labels {first_few(spellings)} are one class.",
                fix="Spell them alike if they are. Else give them longer names that differ.",
            )
        name = max(spellings, key=lambda each: (seen[each], each == key, each))
        classes |= dict.fromkeys(spellings, name)
    merged = [f"{spelling!r} as {name!r}" for spelling, name in classes.items() if spelling != name]
    if merged:
        summary.notes.append(f"Read the labels {first_few(merged, most=10)}.")
    return classes


def _null_spellings(seen: Collection[str], untyped: Collection[str]) -> set[str]:
    markers = {*_MISSING, *_MISSING_AMONG_NUMBERS}
    others = [label for label in seen if label not in markers]
    if others and all(map(_NUMBER.fullmatch, others)):
        return markers
    missing = set(_MISSING)
    for code, form in _CODES.items():
        if code in seen and all(re.fullmatch(form, label) for label in others):
            if code in untyped:
                raise UsageError(
                    f"It is not clear whether the label {code} is a class like "
                    f"{first_few(others)}, or stands for an empty cell.",
                    fix="Empty those cells. If it is a class, save the table as JSON Lines.",
                )
            missing.remove(code)
    return missing


def _check_single(groups: Mapping[str, Sequence[str]]) -> None:
    """Refuse labels that are other labels joined, or the same ones in another order."""
    joined = set()
    for key, spellings in groups.items():
        pieces = frozenset(piece.strip() for piece in re.split("[#|;,]", key))
        if len(pieces) > 1 and not _NUMBER.fullmatch(key):
            if pieces in joined or all(piece in groups for piece in pieces):
                raise _several_labels(f"The label {spellings[0]!r} is several labels in one cell.")
            joined.add(pieces)


def _several_labels(message: str) -> UsageError:
    return UsageError(
        message, fix="The text recipe gives a text one class. Give one label in each row."
    )

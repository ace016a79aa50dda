"""Detects from the names of files and folders which split they belong to."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.splits import PURPOSES, TEST, TRAIN, VALIDATION
from kfp_trainjob.trainer.data.summary import printable

_FORMS = {
    TRAIN: "train(ing|val)?",
    VALIDATION: "val(id(ation)?)?|dev|eval(uation)?",
    TEST: "test(ing|s)?|h[eo]ldout",
}
_FILLERS = {"data", "dataset", "set", "split", "part", "of", "images"}


def split_of(name: str) -> int | None:
    """Return the split in a name such as `test`, `seg_train`, `TestSet` or `train-00001`."""
    split_ids = set(map(_split_of_word, _words(name))) - {None}
    if {TRAIN, TEST} <= split_ids:
        return None
    return next((split for split in (TRAIN, TEST, VALIDATION) if split in split_ids), None)


def is_only_split_name(name: str) -> bool:
    """Return whether a name says nothing but its split, unlike `blood_test`."""
    return not _other_words(name)


def assign(names: Sequence[str]) -> list[int | None]:
    """Return the split of each relative path, by its outermost name that has one."""
    paths = [PurePosixPath(name).parts for name in names]
    # Skip the folders that all paths share, such as the one that an archive adds.
    levels = [len(set(level)) == 1 for level in zip(*paths, strict=False)]
    shared = [*levels, False].index(False)
    deciding = [next((n for n in path[shared:] if split_of(n) is not None), "") for path in paths]
    split_ids = list(map(split_of, deciding))
    unsplit = (path for path, split in zip(paths, split_ids, strict=True) if split is None)
    unsplit_names = {_other_words(path[shared]) for path in unsplit if path[shared:]}
    has_training = TRAIN in split_ids
    for name, split in zip(deciding, split_ids, strict=True):
        is_settled = has_training or is_only_split_name(name) or _other_words(name) in unsplit_names
        if split is not None and not is_settled:
            raise UsageError(
                f"It is not clear whether {printable(name)} is data for {PURPOSES[split]}.",
                fix="Put the data in folders named train and test, or rename it.",
            )
    return split_ids


def _words(name: str) -> list[str]:
    name = re.sub(r"(?i)(\.(csv|tsv|txt|jsonl?|ndjson|parquet|gz|bz2|xz))+$", "", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[\W_](out)", r"\1\2", name))


def _split_of_word(word: str) -> int | None:
    forms = _FORMS.items()
    return next((p for p, form in forms if re.fullmatch(f"({form})(set|data)?", word)), None)


def _other_words(name: str) -> tuple[str, ...]:
    return tuple(w for w in _words(name) if w not in _FILLERS and _split_of_word(w) is None)

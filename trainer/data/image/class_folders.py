"""Derives each image's class and split from the folders that it is in."""

import os
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.trainer.data import labels, split_names, splits
from kfp_trainjob.trainer.data.summary import first_few, printable

LAYOUT = "Give a folder for each class, either directly or under train, val and test."
_NAME_THE_ENCODING = 'Name the encoding, such as encoding="gb18030", or rename the folders.'

Folder = tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    split: int
    label: str


class Tree:
    """The folders that hold images, at any depth."""

    def __init__(self, images: Iterable[str]) -> None:
        self._inside: dict[Folder, dict[str, None]] = {}
        for folder in sorted({tuple(name.split("/")[:-1]) for name in images}):
            for depth, name in enumerate(folder):
                self._inside.setdefault(folder[:depth], {})[name] = None

    def inside(self, folder: Folder) -> list[str]:
        return list(self._inside.get(folder, ()))

    def inner(self, folder: Folder, classes: Collection[str] = ()) -> Folder:
        """Descend through single wrapping folders, such as the one that an archive adds."""
        while len(names := self.inside(folder)) == 1 and self.inside((*folder, names[0])):
            if labels.normalize(names[0]) in classes:
                break
            folder = (*folder, names[0])
        return folder


def find_classes(images: Iterable[str], encoding: str) -> dict[Folder, Placement]:
    """Return the split and label of each class folder. `images` are relative paths."""
    tree = Tree(images)
    groups = _sibling_groups(tree)
    text = _decode_names({folder[-1] for _, folders in groups for folder in folders}, encoding)
    found: dict[Folder, Placement] = {}
    known = labels.KnownClasses()
    for split, folders in groups:
        own: dict[str, Folder] = {}
        # Sibling folders are different classes, even if their names decode alike.
        for folder in folders:
            name, number = text[folder[-1]], 1
            while name in own:
                name = f"{text[folder[-1]]} ({(number := number + 1)})"
            own[name] = folder
        same = known.match(own)
        found |= {folder: Placement(split, same.get(name, name)) for name, folder in own.items()}
        known.add(same.get(name, name) for name in own)
    return found


def _sibling_groups(tree: Tree) -> list[tuple[int, list[Folder]]]:
    """Return each group of sibling class folders, with its split."""
    root = tree.inner(())
    tops = tree.inside(root)
    nested = [name for name in tops if tree.inside((*root, name))]
    if root and split_names.split_of(root[-1]) == splits.TRAIN:
        inside = set(map(split_names.split_of, nested))
        if splits.TRAIN not in inside or inside.isdisjoint([splits.VALIDATION, splits.TEST]):
            return [(splits.TRAIN, [(*root, name) for name in tops])]
    # A class may be called "train" or "blood_test" too, but has no classes inside it.
    split_ids = dict(zip(nested, split_names.assign([*nested, ""]), strict=False))
    held_out = [name for name in nested if split_ids[name] not in (None, splits.TRAIN)]
    training = [name for name in nested if split_ids[name] == splits.TRAIN]
    flat = [name for name in tops if name not in split_ids]
    flat_tests = [n for n in flat if split_names.split_of(n) and split_names.is_only_split_name(n)]
    placed = {*training, *held_out, *flat_tests}
    others = [name for name in tops if name not in placed]
    if flat_tests and not training and not held_out:
        raise _unclear(flat_tests[0], others)
    if training and others and not held_out and not flat_tests:
        raise _unclear(training[0], others)

    def classes_in(top: str, known: Collection[str] = ()) -> list[Folder]:
        home = tree.inner((*root, top), known)
        return [(*home, name) for name in tree.inside(home)]

    if not training and not held_out:
        return [(splits.TRAIN, [(*root, name) for name in tops])]
    named = {labels.normalize(f[-1]) for top in (*training, *held_out) for f in classes_in(top)}
    # Any other folder is a class itself, or holds more classes to train on, or is unlabelled.
    direct = [n for n in others if labels.normalize(n) in named or not (training or n in split_ids)]
    direct += [name for name in flat_tests if labels.normalize(name) in named]
    holders = split_ids.keys() - direct
    more = [name for name in others if name in holders]
    for name in more if training else ():
        if named.isdisjoint(labels.normalize(folder[-1]) for folder in classes_in(name, named)):
            raise UsageError(
                f"The folder {printable(name)} is in no split, and shares no class with them.",
                fix="Move its classes under train, or move it out of the data.",
            )
    groups = [(splits.TRAIN, classes_in(top)) for top in training]
    groups += [(splits.TRAIN, [(*root, name) for name in direct])]
    groups += [(splits.TRAIN, classes_in(top, named)) for top in more]
    known = {labels.normalize(folder[-1]) for _, folders in groups for folder in folders}
    return groups + [(split_ids[top] or splits.TRAIN, classes_in(top, known)) for top in held_out]


def _unclear(name: str, others: list[str]) -> UsageError:
    beside = f" like {first_few(others)}" if others else ""
    return UsageError(
        f"It is not clear whether the folder {printable(name)} is a split, or a class{beside}.",
        fix="Put the folders of all classes under train, and any others under test or val.",
    )


def _decode_names(names: Collection[str], encoding: str) -> dict[str, str]:
    """Decode folder names that are not UTF-8, such as those from a GBK tar file."""
    # If one name is not UTF-8, the others are valid UTF-8 only by chance.
    raw = {} if all(map(_is_text, names)) else {n: os.fsencode(n) for n in sorted(names)}
    raw = {name: each for name, each in raw.items() if not each.isascii()}
    if raw and not encoding:
        sample = b"\n".join(raw.values())
        encoding = decoding.encoding_of(sample, "the class folders' names", _NAME_THE_ENCODING)
    try:
        text = {name: raw[name].decode(encoding) if name in raw else name for name in names}
    except UnicodeError as error:
        raise UsageError(
            f"The names of the folders {first_few(list(raw))} are not {encoding}.",
            fix=_NAME_THE_ENCODING,
        ) from error
    return {name: unicodedata.normalize("NFC", each) for name, each in text.items()}


def _is_text(name: str) -> bool:
    return not any("\udc80" <= letter <= "\udcff" for letter in name)

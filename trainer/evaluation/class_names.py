"""Finds the names of a model's classes, wherever they are, and refuses two lists that disagree."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import ModelRecord
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed

_FILES = ("classes.json", "classes.txt")
_MAX_BYTES = 16 * 2**20
_SHOWN = 8


def reconcile(sources: Mapping[str, Sequence[object] | None]) -> list[str]:
    """Return the names that all sources agree on. Each key says where its list comes from."""
    listed = {where: list(map(str, names)) for where, names in sources.items() if names is not None}
    given = {where: names for where, names in listed.items() if names}
    # The names "0", "1", "2" only repeat the indexes, so they do not conflict with real names.
    real = {w: names for w, names in given.items() if names != list(map(str, range(len(names))))}
    (first, names), *others = (real or given or {"": []}).items()
    for other, theirs in others:
        if theirs != names:
            raise UsageError(
                f"The class names disagree: {first} has {_excerpt(names, theirs)}, and {other} has "
                f"{_excerpt(theirs, names)}.",
                fix="Give the same names in the same order, or name the classes in one place only.",
            )
    return names


def from_data(data: Any) -> list[str]:
    """Return `dataset.classes`, also from behind a Subset or a DataLoader."""
    subsets = []
    while not hasattr(data, "classes") and hasattr(data, "dataset"):
        subsets += [data.indices] if hasattr(data, "indices") else []
        data = data.dataset
    # A target_transform may have given the labels other meanings.
    names = None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
    is_list = isinstance(names, list | tuple) or getattr(names, "ndim", None) == 1
    if names is None or not is_list:
        return []
    labels = getattr(data, "targets", None)
    if labels is not None:
        for indices in reversed(subsets):
            labels = [labels[index] for index in indices]
    # Data that was cut down to some of its classes, or relabelled, keeps the names of all of them.
    is_cut_down = labels is not None and len(names) - 1 not in labels
    return [] if is_cut_down else list(map(str, names))


def from_model(
    record: ModelRecord, origin: Committed, scratch: Path, given: Sequence[str] | None
) -> list[str]:
    """Return the names that the step was given, the model records, and the job wrote."""
    sources = {"classes=": given, "the model": record.classes}
    output, working = checkpoint_manifest.by_folder(origin.manifest)
    # The working folder may hold a downloaded data set's list, so only one beside weights counts.
    has_result = any(map(checkpoint_manifest.may_hold_weights, output))
    weights = [] if has_result else list(filter(checkpoint_manifest.may_hold_weights, working))
    weight_folders = set(map(posixpath.dirname, weights))
    for name in [*output, *(n for n in working if posixpath.dirname(n) in weight_folders)]:
        entry = origin.manifest.files[name]
        if posixpath.basename(name).lower() in _FILES and entry.size <= _MAX_BYTES:
            sources[name] = _read(origin.fetch([name], scratch)[name], name)
    return reconcile(sources)


def _read(path: Path, name: str) -> list[str]:
    """Read a list of class names that the job's own code wrote, as UTF-8."""
    try:
        if path.suffix.lower() == ".txt":
            lines = path.read_text("utf-8-sig").splitlines()
            return [line.strip() for line in lines if line.strip()]
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):  # From indexes to names, or from names to indexes.
            is_by_name = all(type(value) is int for value in content.values())
            names = {i: n for n, i in content.items()} if is_by_name else content
            content = [names[i if is_by_name else str(i)] for i in range(len(content))]
        if not isinstance(content, list):
            raise TypeError(type(content).__name__)
        return list(map(str, content))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"The job's {name} holds no list of class names.",
            fix="Write the names in the order of the model's outputs, or rename the file.",
        ) from error


def _excerpt(names: list[str], others: list[str]) -> str:
    """Show the names from the first difference on, which a long list could otherwise hide."""
    pairs = enumerate(zip(names, others, strict=False))
    start = next((i for i, (a, b) in pairs if a != b), min(len(names), len(others)))
    start = start if start >= _SHOWN else 0
    shown = ", ".join(map(repr, names[start : start + _SHOWN]))
    before, after = "..., " if start else "", ", ..." if start + _SHOWN < len(names) else ""
    return f"{len(names)} ({before}{shown}{after})"

"""Compares a document with the fields of its kind, which `make fields` derives from the CRDs."""

import difflib
import functools
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.manifests import migrate
from kfp_trainjob.launcher.manifests.lint.document import (
    ERROR,
    NOTE,
    WARNING,
    Document,
    Remark,
    Where,
    dotted,
)

_TOP = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = {"name", "generateName", "namespace", "labels", "annotations", "ownerReferences"}
_METADATA |= {"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"}
_METADATA |= {"finalizers", "selfLink"}
_PLAIN: dict[str, tuple[tuple[type, ...], str]] = {
    "s": ((str,), "text"),
    "i": ((int,), "a whole number"),
    "n": ((int, float), "a number"),
    "b": ((bool,), "true or false"),
    "q": ((int, str), "a whole number or text"),
}
_CORE = ("ConfigMap", "PersistentVolume", "PersistentVolumeClaim", "Secret")
_ROLES = ("master", "worker", "chief", "ps", "evaluator", "launcher")
_SEARCH_DEPTH = 4
# Finding where a field belongs takes long, and nobody reads more.
MAX_FAULTS = 200


@functools.cache
def _table() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_suffix(".json").read_text()))


@functools.cache
def _text_map() -> int:
    return int(_table()["records"].index({"values": "s"}))


def _record(shape: Any) -> dict[str, Any]:
    return dict(_table()["records"][shape]) if isinstance(shape, int) else {}


def check(document: Document) -> Iterator[Remark]:
    body, known = document.body, _table()["kinds"]
    for where in document.repeated:
        yield document.remark(ERROR, where, "It is there twice.", "Keep one of them.")
    yield from _check_metadata(document)
    if releases := known.get(f"{body.get('apiVersion')} {document.kind}"):
        yield from _check_spec(document, releases)
    else:
        yield from _check_kind(document, [key.split() for key in known])


def _check_metadata(document: Document) -> Iterator[Remark]:
    metadata = document.body.get("metadata", {})
    if not isinstance(metadata, dict):
        yield document.remark(
            ERROR, ("metadata",), "It is no block.", "Indent name under it.", spoils=True
        )
        return
    for key in metadata.keys() - _METADATA:
        fix = (
            "Move it to the left, level with metadata."
            if key in _TOP
            else choices(key, ["name", "namespace", "labels", "annotations"])
        )
        yield document.remark(ERROR, ("metadata", key), "There is no such field.", fix, spoils=True)
    text_map = _text_map()
    for key, shape in {
        "name": "s",
        "namespace": "s",
        "labels": text_map,
        "annotations": text_map,
    }.items():
        if key in metadata:
            yield from _Walk(document).value(metadata[key], shape, ("metadata", key), [])
    if not metadata.get("name") and not metadata.get("generateName"):
        is_job = document.kind.endswith(("Job", "JobSet"))
        yield document.remark(
            ERROR, ("metadata", "name"), "It has no name.", "Give it one.", is_mended=is_job
        )


def _check_kind(document: Document, known: list[list[str]]) -> Iterator[Remark]:
    kind = document.kind
    if versions := [version for version, name in known if name == kind]:
        message, fix = (
            f"No current operator serves {kind} in that version.",
            f"Write {' or '.join(versions)}.",
        )
        yield document.remark(ERROR, ("apiVersion",), message, fix, spoils=True)
    elif "kind" not in document.body or "apiVersion" not in document.body:
        missing = "apiVersion" if "kind" in document.body else "kind"
        yield document.remark(
            ERROR,
            (missing,),
            "It is missing.",
            "Every object begins with apiVersion and kind.",
            spoils=True,
        )
    elif kind not in _CORE:
        names = {name.lower(): name for name in [*_CORE, *(name for _, name in known)]}
        plain = unicodedata.normalize("NFKC", kind).lower()
        if near := difflib.get_close_matches(plain, names, 1, 0.85):
            message, fix = f"There is no kind {kind}.", f"Write {names[near[0]]}."
            yield document.remark(ERROR, ("kind",), message, fix, spoils=True)
        else:
            yield document.remark(NOTE, ("kind",), f"A {kind} is not checked.", "", spoils=True)


def _check_spec(document: Document, releases: dict[str, int]) -> Iterator[Remark]:
    """Trainer's releases share one apiVersion, so the one that fits best is taken."""

    def against(shape: int) -> list[Remark]:
        top = {"fields": dict.fromkeys(_TOP, "*") | {"spec": shape}, "required": ["spec"]}
        return list(itertools.islice(_Walk(document).block(document.body, top, (), []), MAX_FAULTS))

    results = {release: against(shape) for release, shape in sorted(releases.items(), reverse=True)}
    newest, best = next(iter(results)), min(results, key=lambda release: len(results[release]))
    yield from results[best]
    fitting = ", ".join(r for r in sorted(results) if len(results[r]) == len(results[best]))
    for remark in results[newest]:
        if remark.field not in [each.field for each in results[best]]:
            message = f"This form is that of Trainer {fitting}, and {newest} refuses it."
            yield Remark(
                NOTE, remark.line, remark.field, message, "train(manifest=) carries it over."
            )


class _Walk:
    def __init__(self, document: Document) -> None:
        self._document = document

    def value(self, value: Any, shape: Any, where: Where, above: list[Any]) -> Iterator[Remark]:
        """`above` has the place and the record of each block around it."""
        record = _record(shape)
        if isinstance(value, str) and value.startswith("{{") and shape != "s":
            yield self._error(where, "It is still a template.", "Render it, as with helm template.")
        elif "choices" in record:
            if value not in record["choices"]:
                known = [str(choice) for choice in record["choices"]]
                # A newer release may have another choice, but not one of these in another case.
                is_new = isinstance(value, str) and value.lower() not in map(str.lower, known)
                is_new = is_new and where[-1] not in above[-1][1].get("required", [])
                yield self._error(where, f"It is {value!r}.", choices(value, known), not is_new)
        elif isinstance(shape, list):
            if not isinstance(value, list):
                yield self._error(
                    where, "It must be a list.", "Begin each of its items with a dash."
                )
            for index, item in enumerate(value if isinstance(value, list) else ()):
                yield from self.value(item, shape[0], (*where, index), above)
        elif record and not isinstance(value, dict):
            yield self._error(
                where,
                "It must be a block of fields.",
                "Check the dashes and the indentation under it.",
            )
        elif "values" in record:
            for key, item in value.items():
                yield from self.value(item, record["values"], (*where, key), above)
        elif record:
            yield from self.block(value, record, where, above)
        elif shape in _PLAIN and type(value) not in _PLAIN[shape][0]:
            is_scalar = not isinstance(value, dict | list | None)
            fix = "Put it in quotes." if shape in "sq" else "Write it without quotes."
            shown = json.dumps(value) if is_scalar else "not one value"
            yield self._error(
                where,
                f"It is {shown}, and must be {_PLAIN[shape][1]}.",
                fix if is_scalar else "Check the indentation under it.",
            )

    def block(self, value: Any, record: Any, where: Where, above: list[Any]) -> Iterator[Remark]:
        above = [*above, (where, record)]
        for key, item in value.items():
            if key in record["fields"]:
                yield from self.value(item, record["fields"][key], (*where, key), above)
            else:
                yield self._unknown((*where, key), above)
        for key in record.get("required", []):
            if key not in value and not _is_filled_in(self._document.kind, (*where, key)):
                yield self._error(
                    (*where, key), "It is missing.", "Add it, or indent what belongs under it."
                )

    def _unknown(self, where: Where, above: list[Any]) -> Remark:
        key, kind = str(where[-1]), self._document.kind
        if kind in migrate.HAS_RUN_POLICY and where[:-1] == ("spec",) and key in migrate.RUN_POLICY:
            message = "It stood here in an older version, and belongs under runPolicy."
            fix = "Move it there, as train(manifest=) does."
            return self._document.remark(WARNING, where, message, fix, is_mended=True)
        own = above[-1][1]["fields"]
        near = difflib.get_close_matches(key.lower(), {name.lower() for name in own}, 1, 0.8)
        if (home := _home(key, above)) and not (near and near[0] == key.lower()):
            message = f"It belongs under {home}, and has no effect here."
            if key == "workerGroupSpecs":
                message = f"It belongs under {home}. Here the cluster would have no workers."
            is_certain = key == "workerGroupSpecs" or key.lower() in _ROLES or len(where) == 1
            fix = "Move it there, with all that is under it."
            return self._error(where, message, fix, is_certain)
        fix = choices(key, own).partition("Choose")[0].strip() or "Remove it."
        return self._error(where, "There is no such field here.", fix, len(where) == 1)

    def _error(self, where: Where, message: str, fix: str, is_certain: bool = True) -> Remark:
        return self._document.remark(ERROR, where, message, fix, spoils=True, is_certain=is_certain)


def _is_filled_in(kind: str, where: Where) -> bool:
    """Return whether a webhook sets this required field, which it does before the schema counts."""
    names = tuple(part for part in where if isinstance(part, str))
    return (kind, *names) == ("JobSet", "spec", "failurePolicy", "rules", "name")


def _home(key: str, above: list[Any]) -> str:
    """The nearest block that has such a field: one around it, or one a little way inside those."""
    candidates = []
    for climbed, (where, record) in enumerate(reversed(above)):
        level = [(where, record)]
        for depth in range(_SEARCH_DEPTH):
            for place, each in level:
                is_role = key.lower() in _ROLES and dotted(place).endswith("ReplicaSpecs")
                if is_role or key in each.get("fields", {}):
                    candidates.append((climbed + depth, depth, dotted(place)))
            level = [inner for place, each in level for inner in _inside(place, each)]
    return min(candidates)[2].replace("(top)", "the top level") if candidates else ""


def _inside(where: Where, record: dict[str, Any]) -> Iterator[tuple[Where, dict[str, Any]]]:
    shapes = record.get("fields") or ({"*": record["values"]} if "values" in record else {})
    for name, shape in shapes.items():
        is_list = isinstance(shape, list)
        if inner := _record(shape[0] if is_list else shape):
            yield (*where, f"{name}[]" if is_list else name), inner

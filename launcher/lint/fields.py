"""Compares a document with the fields of its kind, which `make fields` derives from the CRDs."""

import difflib
import functools
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.finding import Finding, Level, Where, dotted
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.lint.document import Document, LintRules

_TOP = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = {"name", "generateName", "namespace", "labels", "annotations", "ownerReferences"}
_METADATA |= {"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"}
_METADATA |= {"finalizers", "selfLink"}
_PLAIN: dict[str, tuple[tuple[type, ...], str]] = {
    "s": ((str,), "a string"),
    "i": ((int,), "an integer"),
    "n": ((int, float), "a number"),
    "b": ((bool,), "true or false"),
    "q": ((int, str), "an integer or a string"),
}
_CORE = ("ConfigMap", "PersistentVolume", "PersistentVolumeClaim", "Secret")
_NOT_A_BLOCK = "It must be a block of fields."
_SEARCH_DEPTH = 4
# Finding where a field belongs is slow, and nobody reads more findings than this.
MAX_FAULTS = 200

# A letter for a scalar, `[shape]` for a list, or the index of a record in the table.
_Shape = str | int | list["_Shape"]
# The path and the record of each block around a value, the outermost first.
_Path = list[tuple[Where, Object]]


@functools.cache
def _table() -> Object:
    return dict(json.loads(Path(__file__).with_suffix(".json").read_text()))


@functools.cache
def _string_map() -> int:
    return int(_table()["records"].index({"values": "s"}))


def _record(shape: _Shape) -> Object:
    return dict(_table()["records"][shape]) if isinstance(shape, int) else {}


def check(document: Document) -> Iterator[Finding]:
    body, known = document.body, _table()["kinds"]
    for where in document.repeated:
        yield document.error(where, "It appears twice.", "Keep one of them.")
    yield from _check_metadata(document)
    if releases := known.get(f"{body.get('apiVersion')} {document.kind}"):
        yield from _check_spec(document, releases)
    else:
        yield from _check_kind(document, [key.split() for key in known])


def _check_metadata(document: Document) -> Iterator[Finding]:
    metadata = document.body.get("metadata", {})
    if not isinstance(metadata, dict):
        fix = "Indent name under it."
        yield document.error(("metadata",), _NOT_A_BLOCK, fix, breaks_schema=True)
        return
    for key in metadata.keys() - _METADATA:
        known = choices(key, ["name", "namespace", "labels", "annotations"])
        fix = "Move it to the left, level with metadata." if key in _TOP else known
        yield document.error(("metadata", key), "There is no such field.", fix, breaks_schema=True)
    shapes: dict[str, _Shape] = {"name": "s", "namespace": "s"}
    for key, shape in (shapes | dict.fromkeys(["labels", "annotations"], _string_map())).items():
        if key in metadata:
            yield from _Walk(document).value(metadata[key], shape, ("metadata", key), [])
    if not metadata.get("name") and not metadata.get("generateName"):
        where = ("metadata", "name")
        yield document.error(where, "It is missing.", "Add a name.", is_auto_fixed=document.is_job)


def _check_kind(document: Document, known: list[list[str]]) -> Iterator[Finding]:
    kind = document.kind
    if versions := [version for version, name in known if name == kind]:
        message = f"No current operator serves {kind} in that version."
        fix = f"Write {' or '.join(versions)}."
        yield document.error(("apiVersion",), message, fix, breaks_schema=True)
    elif "kind" not in document.body or "apiVersion" not in document.body:
        missing = "apiVersion" if "kind" in document.body else "kind"
        fix = "Every object begins with apiVersion and kind."
        yield document.error((missing,), "It is missing.", fix, breaks_schema=True)
    elif kind not in _CORE:
        names = {name.lower(): name for name in [*_CORE, *(name for _, name in known)]}
        plain = unicodedata.normalize("NFKC", kind).lower()
        if near := difflib.get_close_matches(plain, names, 1, 0.85):
            message, fix = f"There is no kind {kind}.", f"Write {names[near[0]]}."
            yield document.error(("kind",), message, fix, breaks_schema=True)
        else:
            message = f"A {kind} is not checked."
            yield document.finding(Level.NOTE, ("kind",), message, "", breaks_schema=True)


def _check_spec(document: Document, releases: dict[str, int]) -> Iterator[Finding]:
    """Check against the release that fits best, since Trainer's releases share one apiVersion."""

    def against(shape: int) -> list[Finding]:
        top = {"fields": dict.fromkeys(_TOP, "*") | {"spec": shape}, "required": ["spec"]}
        return list(itertools.islice(_Walk(document).block(document.body, top, (), []), MAX_FAULTS))

    results = {release: against(shape) for release, shape in sorted(releases.items(), reverse=True)}
    newest, best = next(iter(results)), min(results, key=lambda release: len(results[release]))
    yield from results[best]
    fitting = ", ".join(r for r in sorted(results) if len(results[r]) == len(results[best]))
    for finding in results[newest]:
        if finding.field not in [each.field for each in results[best]]:
            message = f"This form is that of Trainer {fitting}, and {newest} refuses it."
            fix = "train(manifest=) migrates it."
            yield document.finding(Level.NOTE, finding.where, message, fix)


class _Walk:
    def __init__(self, document: Document) -> None:
        self._document = document

    def value(self, value: object, shape: _Shape, where: Where, above: _Path) -> Iterator[Finding]:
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
                yield self._error(where, "It must be a list.", "Begin each item with a dash.")
            for index, item in enumerate(value if isinstance(value, list) else ()):
                yield from self.value(item, shape[0], (*where, index), above)
        elif record:
            if not isinstance(value, dict):
                fix = "Check the dashes and the indentation under it."
                yield self._error(where, _NOT_A_BLOCK, fix)
            elif "values" in record:
                for key, item in value.items():
                    yield from self.value(item, record["values"], (*where, key), above)
            else:
                yield from self.block(value, record, where, above)
        elif isinstance(shape, str) and shape in _PLAIN and type(value) not in _PLAIN[shape][0]:
            is_scalar = not isinstance(value, dict | list | None)
            fix = "Put it in quotes." if shape in "sq" else "Write it without quotes."
            shown = json.dumps(value) if is_scalar else "not one value"
            fix = fix if is_scalar else "Check the indentation under it."
            yield self._error(where, f"It is {shown}, and must be {_PLAIN[shape][1]}.", fix)

    def block(self, value: Object, record: Object, where: Where, above: _Path) -> Iterator[Finding]:
        above = [*above, (where, record)]
        for key, item in value.items():
            if key in record["fields"]:
                yield from self.value(item, record["fields"][key], (*where, key), above)
            else:
                yield self._unknown((*where, key), above)
        for key in record.get("required", []):
            path = ".".join(part for part in (*where, key) if isinstance(part, str))
            if key not in value and path not in self._document.rules.defaulted_fields:
                fix = "Add it, or indent what belongs under it."
                yield self._error((*where, key), "It is missing.", fix)

    def _unknown(self, where: Where, above: _Path) -> Finding:
        key, rules = str(where[-1]), self._document.rules
        if where[:-1] == ("spec",) and (block := rules.moved_fields.get(key)):
            message = f"It stood here in an older version, and belongs under {block}."
            fix = "Move it there, as train(manifest=) does."
            return self._document.warning(where, message, fix, is_auto_fixed=True)
        own = {name.lower(): name for name in above[-1][1]["fields"]}
        if key.lower() not in own and (home := _home(key, above, rules)):
            effect = rules.essential_fields.get(key)
            message = f"It belongs under {home}. {effect or 'It has no effect here.'}"
            is_certain = bool(effect) or key.lower() in rules.roles or len(where) == 1
            return self._error(where, message, "Move it there, with its contents.", is_certain)
        near = difflib.get_close_matches(key.lower(), own, 1)
        fix = f"Did you mean {own[near[0]]!r}?" if near else "Remove it."
        return self._error(where, "There is no such field here.", fix, len(where) == 1)

    def _error(self, where: Where, message: str, fix: str, is_certain: bool = True) -> Finding:
        return self._document.error(where, message, fix, breaks_schema=True, is_certain=is_certain)


def _home(key: str, above: _Path, rules: LintRules) -> str:
    """Return the nearest block with such a field, among the enclosing ones and their children."""
    candidates = []
    for climbed, (where, record) in enumerate(reversed(above)):
        level = [(where, record)]
        for depth in range(_SEARCH_DEPTH):
            for place, each in level:
                is_role = key.lower() in rules.roles and place[-1:] == (rules.roles_field,)
                if is_role or key in each.get("fields", {}):
                    candidates.append((climbed + depth, depth, dotted(place), place))
            level = [inner for place, each in level for inner in _inside(place, each)]
    if not candidates:
        return ""
    *_, name, place = min(candidates, key=lambda candidate: candidate[:3])
    return name if place else "the top level"


def _inside(where: Where, record: Object) -> Iterator[tuple[Where, Object]]:
    shapes = record.get("fields") or ({"*": record["values"]} if "values" in record else {})
    for name, shape in shapes.items():
        is_list = isinstance(shape, list)
        if inner := _record(shape[0] if is_list else shape):
            yield (*where, f"{name}[]" if is_list else name), inner

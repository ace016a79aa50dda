"""Reads a file of manifests as Kubernetes would, and remembers the line of each field."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.launcher.kube.objects import Object

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 64, 100_000
ERROR, WARNING, NOTE = "error", "warning", "note"
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TAG = "tag:yaml.org,2002:"

Where = tuple[str | int, ...]


@dataclass(frozen=True)
class Remark:
    level: str
    line: int
    field: str
    message: str
    fix: str
    is_mended: bool = False  # `train(manifest=)` puts it right.
    spoils: bool = False  # The document lacks the shape that other checks count on.
    is_certain: bool = True  # If not, a newer release or a webhook may make it right.
    where: Where = ()

    def __str__(self) -> str:
        return f"{self.level}: {self.field}: {self.message} {self.fix}".rstrip()


@dataclass
class Document:
    body: Object = field(default_factory=dict)
    lines: dict[Where, int] = field(default_factory=dict)
    repeated: list[Where] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return str(self.body.get("kind"))

    def remark(self, level: str, where: Where, message: str, fix: str, **flags: bool) -> Remark:
        """At the line of the field or, if that is missing, of what should hold it."""
        nearest = next(where[:n] for n in range(len(where), -1, -1) if where[:n] in self.lines)
        return Remark(level, self.lines[nearest], dotted(where), message, fix, where=where, **flags)


def dotted(where: Where) -> str:
    return (
        "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in where).lstrip(".") or "(top)"
    )


def load(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _unreadable(path.name, f"it is over the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", fix="Correct its path."
        ) from error
    text = decoding.decode(content, path.name, among=decoding.UNICODE)
    return re.sub(r"\r\n?", "\n", text)


def parse(text: str, name: str) -> list[Document]:
    as_json = None
    with contextlib.suppress(ValueError, RecursionError):
        as_json = json.loads(text, parse_constant=str)
        # JSON is YAML but for these. It is read as that too, for its lines.
        text = re.sub(r"(?i)\\ud[89a-f][0-9a-f]{2}", r"\\u0020", text.replace("\t", " "))
    try:
        check_limits(text, name)
        documents = [_build(node) for node in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # A newer libyaml's own limit, which it may meet first.
            raise _unreadable(name, _TOO_DEEP) from error
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}," if mark else name
        raise UsageError(
            f"{where} is not YAML: {getattr(error, 'problem', None) or error}.",
            fix=_likely_fix(text),
        ) from error
    if as_json is not None:
        documents[0].body = _without_nulls(as_json)
    found = [each for document in documents for each in _unlisted(document, name)]
    if not found:
        raise _unreadable(name, "it is empty")
    return found


def _likely_fix(text: str) -> str:
    """A manifest is often copied from a web page, or from a chart."""
    for pattern, fix in (
        ("\xa0", "Line {} has a no-break space. Replace those with spaces."),
        ("(?m)^```", "Remove the ``` on line {}."),
        (r"\{\{-? *(if|range|end|include|toYaml|with)\b", "Render the template on line {} first."),
    ):
        if found := re.search(pattern, text):
            return fix.format(text.count("\n", 0, found.start()) + 1)
    return "Check the indentation there: it takes spaces, and no tabs."


def check_limits(text: str, name: str) -> None:
    """From the parser's events, before anything is built. An alias counts as what it repeats."""
    total = 0
    blocks: list[list[Any]] = [["", 0, 0]]  # Those that are open: anchor, start and height.
    anchors: dict[str, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor or "", None)
            blocks.append([event.anchor, total, 0])
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, inner = blocks.pop()
            anchors[anchor] = total - start, (height := inner + 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                line = event.start_mark.line + 1 if event.start_mark else 0
                raise _unreadable(name, f"the alias on line {line} is unknown, or inside itself")
            size, height = anchors[event.anchor]
            total += size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor or ""] = (size := 1 + len(event.value) // 32), 0
            total += size
        blocks[-1][2] = max(blocks[-1][2], height)
        if len(blocks) - 1 + height > MAX_DEPTH:
            raise _unreadable(name, _TOO_DEEP)
        if total > MAX_VALUES:
            raise _unreadable(name, f"with its aliases it has over {MAX_VALUES:,} values")


def _build(root: yaml.Node) -> Document:
    document, scalars = Document(), yaml.SafeLoader("")

    def build(node: yaml.Node, where: Where) -> Any:
        document.lines.setdefault(where, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*where, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            # To Kubernetes, a date is text, and so is 1:2.
            kind = node.tag.removeprefix(_TAG)
            if kind in ("null", "bool") or (
                kind in ("int", "float") and re.fullmatch(r"[^:nN]+", node.value)
            ):
                with contextlib.suppress(ValueError, KeyError):
                    return scalars.construct_object(node)
            return node.value
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            # A template's {{ name }} reads as a mapping inside a key.
            return "{{ ... }}"
        fields: Object = {}
        sources = []
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    sources.append(build(source, where))
                continue
            if key.value in fields:
                document.repeated.append((*where, key.value))
            document.lines[(*where, key.value)] = key.start_mark.line + 1
            fields[key.value] = build(value, (*where, key.value))
        layers = [each for each in reversed(sources) if isinstance(each, dict)]
        return {key: value for layer in (*layers, fields) for key, value in layer.items()}

    document.body = _without_nulls(build(root, ()))
    return document


def _without_nulls(value: Any) -> Any:
    """The API server drops them too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _unlisted(document: Document, name: str) -> list[Document]:
    """`kubectl get` puts several objects in a List."""
    body: Any = document.body
    if body is None or body == "":
        return []
    prefix: Where = ()
    if isinstance(body, dict):
        if body.get("kind") != "List":
            return [document]
        body, prefix = body.get("items"), ("items",)
    if not isinstance(body, list) or not all(isinstance(item, dict) for item in body):
        raise _unreadable(name, f"what begins on line {document.lines[()]} is no Kubernetes object")

    items = {(*prefix, index): Document(item) for index, item in enumerate(body)}
    depth = len(prefix) + 1
    for where, line in document.lines.items():
        if item := items.get(where[:depth]):
            item.lines[where[depth:]] = line
    for where in document.repeated:
        if item := items.get(where[:depth]):
            item.repeated.append(where[depth:])
    return list(items.values())


def _unreadable(name: str, why: str) -> UsageError:
    return UsageError(f"Cannot read {name}: {why}.", fix="Give a job's manifest, as YAML or JSON.")

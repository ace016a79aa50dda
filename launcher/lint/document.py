"""Reads a file of manifests as Kubernetes would, and remembers the line of each field."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.launcher.finding import Finding, Level, Where
from kfp_trainjob.launcher.kube.objects import Object

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 64, 100_000
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class LintRules:
    """What an adapter tells the linter about one kind of document."""

    # The kind's own rules. They get the document, and all the valid documents of its file.
    check: Callable[["Document", Sequence["Document"]], Iterable[Finding]] = lambda *_: ()
    max_name_length: int = 0
    added_volumes: tuple[str, ...] | None = ()  # Its operator adds these. None allows any name.
    has_partial_pods: bool = False  # Its pod templates are patches, or are completed by a job.
    has_shell: bool = False  # Its operator runs the commands of its containers in a shell.
    roles_field: str = ""
    roles: tuple[str, ...] = ()  # In lower case.
    moved_fields: Mapping[str, str] = field(default_factory=dict)  # Each left `spec` for a block.
    essential_fields: Mapping[str, str] = field(default_factory=dict)  # Why each must be in place.
    defaulted_fields: tuple[str, ...] = ()  # A webhook sets these before the schema requires them.


@dataclass
class Document:
    body: Object = field(default_factory=dict)
    lines: dict[Where, int] = field(default_factory=dict)
    repeated: list[Where] = field(default_factory=list)
    rules: LintRules = field(default_factory=LintRules)
    is_job: bool = False

    @property
    def kind(self) -> str:
        return str(self.body.get("kind"))

    def finding(self, level: Level, where: Where, message: str, fix: str, **flags: bool) -> Finding:
        """Return a finding at the field's line or, if the field is missing, at its parent's."""
        nearest = next(where[:n] for n in range(len(where), -1, -1) if where[:n] in self.lines)
        return Finding(level, message, fix, "", self.lines[nearest], where, **flags)

    def error(self, where: Where, message: str, fix: str, **flags: bool) -> Finding:
        return self.finding(Level.ERROR, where, message, fix, **flags)

    def warning(self, where: Where, message: str, fix: str, **flags: bool) -> Finding:
        return self.finding(Level.WARNING, where, message, fix, **flags)


def load(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _unreadable(path.name, f"it is over the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}."
        raise UsageError(message, fix="Correct its path.") from error
    text = decoding.decode(content, path.name, among=decoding.UNICODE)
    return re.sub(r"\r\n?", "\n", text)


def parse(text: str, name: str) -> list[Document]:
    as_json = None
    with contextlib.suppress(ValueError, RecursionError):
        as_json = json.loads(text, parse_constant=str)
        # JSON is valid YAML except for surrogates and tabs. The YAML parser finds the lines.
        text = re.sub(r"(?i)\\ud[89a-f][0-9a-f]{2}", r"\\u0020", text.replace("\t", " "))
    try:
        check_limits(text, name)
        documents = [_build(node) for node in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # A newer libyaml has a limit of its own.
            raise _unreadable(name, _TOO_DEEP) from error
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}," if mark else name
        problem = getattr(error, "problem", None) or error
        raise UsageError(f"{where} is not YAML: {problem}.", fix=_likely_fix(text)) from error
    if as_json is not None:
        documents[0].body = _without_nulls(as_json)
    found = [each for document in documents for each in _unlisted(document, name)]
    if not found:
        raise _unreadable(name, "it is empty")
    return found


def _likely_fix(text: str) -> str:
    """Guess the fix from what copying a web page or a Helm chart leaves in a manifest."""
    for pattern, fix in (
        ("\xa0", "Line {} has a no-break space. Replace those with spaces."),
        ("(?m)^```", "Remove the ``` on line {}."),
        (r"\{\{-? *(if|range|end|include|toYaml|with)\b", "Render the template on line {} first."),
    ):
        if found := re.search(pattern, text):
            return fix.format(text.count("\n", 0, found.start()) + 1)
    return "Check the indentation there: it takes spaces, and no tabs."


def check_limits(text: str, name: str) -> None:
    """Check the size and depth before anything is built. An alias counts as what it repeats."""
    total = 0
    blocks, heights = [("", 0)], [0]  # The anchor, the start and the height of each open block.
    anchors: dict[str, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor or "", None)
            blocks.append((event.anchor or "", total))
            heights.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = blocks.pop(), heights.pop() + 1
            anchors[anchor] = total - start, height
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                line = event.start_mark.line + 1 if event.start_mark else 0
                raise _unreadable(name, f"the alias on line {line} is unknown, or inside itself")
            size, height = anchors[event.anchor]
            total += size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor or ""] = (size := 1 + len(event.value) // 32), 0
            total += size
        heights[-1] = max(heights[-1], height)
        if len(blocks) - 1 + height > MAX_DEPTH:
            raise _unreadable(name, _TOO_DEEP)
        if total > MAX_VALUES:
            raise _unreadable(name, f"with its aliases it has over {MAX_VALUES:,} values")


def _build(root: yaml.Node) -> Document:
    document, scalars = Document(), yaml.SafeLoader("")

    def build(node: yaml.Node, where: Where) -> object:
        document.lines.setdefault(where, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*where, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            # Kubernetes reads a date, or 1:2, as a string.
            kind = node.tag.removeprefix(_TAG)
            is_number = kind in ("int", "float") and re.fullmatch(r"[^:nN]+", node.value)
            if is_number or kind in ("null", "bool"):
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


def _without_nulls(value: object) -> Any:
    """Drop the null fields, as the API server does."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _unlisted(document: Document, name: str) -> list[Document]:
    """Return the items of a List, as `kubectl get` prints it, or else the document itself."""
    body: object = document.body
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

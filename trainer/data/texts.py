"""Labelled texts, chats, and prompts with their completions, from tables or from the hub."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

from kfp_trainjob.contract import records
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.log import count
from kfp_trainjob.storage.fingerprint import walk
from kfp_trainjob.trainer.data import sources, splits, tables
from kfp_trainjob.trainer.data.packs import Pack, Record, some

HUB = "hf://"
_KNOWN = {
    "classification": (
        ("text", "sentence", "review", "content", "comment", "message"),
        ("label", "labels", "class", "category", "sentiment", "target"),
    ),
    "sft": (
        ("prompt", "instruction", "question"),
        ("completion", "response", "output", "answer"),
    ),
}
_CHATS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}
_NO_LABEL = ("nan", "#n/a", "null")  # As programs write an empty cell.
_MAX_CLASSES = 10_000

Source = tuple[int, Callable[[], tables.Rows]]


class _Columns:
    def __init__(self, task: str, text: str, label: str) -> None:
        self._task = task
        given = map(tables.column, (text, label))
        self._wanted = [
            [own] if own else known for own, known in zip(given, _KNOWN[task], strict=True)
        ]

    def find(self, names: Collection[str]) -> list[str]:
        """The text's and the label's, or a chat's alone. Empty if they are not there."""
        found = [next((name for name in known if name in names), "") for known in self._wanted]
        chats = [name for name in _CHATS if name in names and self._task == "sft"]
        return found if all(found) else chats[:1]

    def choose(self, names: Collection[str], where: str) -> list[str]:
        if found := self.find(names):
            return found
        for known in self._wanted:
            if len(known) == 1 and known[0] not in names:
                fix = choices(known[0], list(names)[:30])
                raise UsageError(f"{where}, has no column {known[0]!r}.", fix=fix)
        what = "text and the label" if self._task == "classification" else "prompt and the answer"
        raise UsageError(
            f"{where}: it is not clear which columns hold the {what}. "
            f"It has {', '.join(name[:40] for name in list(names)[:30])}.",
            fix="Name them with text_column and label_column. The table needs a header row.",
        )


def pack(uri: str, task: str, text_column: str, label_column: str, seed: int) -> Pack:
    columns = _Columns(task, text_column, label_column)
    key, parts = _from_hub(uri) if uri.startswith(HUB) else _from_files(uri, columns)

    def read(warnings: list[str]) -> Iterator[Record]:
        skipped = []
        for part, rows in parts:
            chosen: list[str] = []
            for where, row in rows():
                chosen = columns.find(row) or chosen or columns.choose(row, where)
                cells = [row.get(name) for name in chosen]
                is_unlabelled = task != "sft" and str(cells[1]).strip().lower() in _NO_LABEL
                if is_unlabelled or any(c is None or c != c or not str(c).strip() for c in cells):
                    skipped.append(where)
                elif task == "sft":
                    content = json.dumps(_exchange(cells, row, where))
                    yield Record(part, "", content, content.encode())
                else:
                    text, label = (_text(cell, where) for cell in cells)
                    yield Record(part, label, text, text.encode(errors="replace"))
        if skipped:
            rows_left = count(len(skipped), "row")
            warnings.append(f"{rows_left} left out, with an empty cell: {some(skipped)}.")

    found = Pack(records.digest_of([key, task, text_column, label_column])[7:31], read, seed)
    if len(found.classes) > min(max(len(found.labels) // 2, 20), _MAX_CLASSES):
        raise UsageError(
            f"The {len(found.labels):,} rows have {len(found.classes):,} different labels.",
            fix="Name the column of the classes with label_column.",
        )
    return found


def _text(cell: Any, where: str) -> str:
    if isinstance(cell, list | dict):
        raise UsageError(f"{where}, has a list or an object for a text.", fix="Give one value.")
    return str(cell).strip()


def _exchange(cells: list[Any], row: dict[str, Any], where: str) -> Any:
    """A list of messages, or the texts of a prompt and its completion."""
    if len(cells) == 2 and not all(isinstance(cell, list) for cell in cells):
        context = row.get("input") if "instruction" in row else None
        prompt, answer = (cell if isinstance(cell, str) else _text(cell, where) for cell in cells)
        return {"prompt": f"{prompt}\n\n{context}" if context else prompt, "completion": answer}
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        turns = [turn for c in cells for turn in (json.loads(c) if isinstance(c, str) else c)]
        said = [
            (t.get("role", t.get("from")).lower(), t.get("content", t.get("value"))) for t in turns
        ]
        messages = [{"role": _ROLES.get(role, role), "content": text} for role, text in said]
        has_answer = any(each["role"] == "assistant" for each in messages[1:])
        if has_answer and all(isinstance(text, str) for _, text in said):
            return messages
    raise UsageError(
        f"{where}, is no chat with an answer.",
        fix="Give a list of objects with role and content, with an assistant's after the first.",
    )


def _from_files(uri: str, columns: _Columns) -> tuple[str, list[Source]]:
    root = sources.fetch(uri)
    parts = {root: splits.TRAIN}
    if root.is_dir():
        files = sorted(path for path in walk(root) if path.suffix.lower() in tables.SUFFIXES)
        named = {path: splits.named(str(path.relative_to(root))) for path in files}
        has_parts = splits.TRAIN in named.values()
        parts = {f: part for f, part in named.items() if part is not None and has_parts}
        parts = parts or dict.fromkeys(files, splits.TRAIN)
    if not parts:
        raise UsageError(f"{uri} holds no table.", fix=f"Give {', '.join(tables.SUFFIXES)} files.")

    def reader(path: Any) -> Callable[[], tables.Rows]:
        return lambda: tables.read(path, lambda names: bool(columns.find(names)))

    return sources.stamp(list(parts)), [(part, reader(path)) for path, part in parts.items()]


def _from_hub(uri: str) -> tuple[str, list[Source]]:
    import datasets

    name, _, config = uri.removeprefix(HUB).partition(":")
    try:
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # It raises whatever the hub's client does.
        raise UsageError(
            f"Cannot load {uri}: {str(error)[:500]}",
            fix="Write hf://OWNER/NAME or hf://OWNER/NAME:CONFIG. A private one needs $HF_TOKEN.",
        ) from error

    def reader(split: str) -> Callable[[], tables.Rows]:
        names = {key: f.names for key, f in loaded[split].features.items() if hasattr(f, "names")}
        for_row = (
            row | {k: known[row[k]] if row[k] >= 0 else None for k, known in names.items()}
            for row in loaded[split]
        )
        return lambda: ((f"{split}, row {n}", tables.keyed(r)) for n, r in enumerate(for_row, 1))

    parts = [(part, reader(each)) for each in loaded if (part := splits.named(each)) is not None]
    return str([loaded[each]._fingerprint for each in loaded]), parts

"""Reads a row as a chat, or as a prompt with its completion. It refuses what would be dropped."""

import contextlib
import json

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.text.columns import CONTEXT, SYSTEM, ColumnChoice
from kfp_trainjob.trainer.data.text.tables import Row

# A list of messages, or the texts of a prompt and its completion.
Exchange = list[dict[str, str]] | dict[str, str]

MAX_TURNS = 2000
_ROLES = {name: name for name in ("system", "developer", "user", "assistant")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
UNUSED_COLUMNS = ("tools", "functions", "history", "documents", "image", "images")
_UNUSED_FIELDS = ["tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning"]
_UNUSED_FIELDS += ["thinking", "refusal", "name", "audio", "images"]


def is_empty(cell: object) -> bool:
    return cell is None or cell != cell or cell in ([], {}) or not str(cell).strip()


def text_of(cell: object, where: str) -> str:
    if isinstance(cell, list | dict):
        raise UsageError(f"{where}, has a list or an object for a text.", fix="Give one value.")
    return cell if isinstance(cell, str) else str(cell)


def exchange_of(row: Row, choice: ColumnChoice) -> Exchange | None:
    """Return the row's chat or prompt and completion, or None if it has no answer to learn."""
    where = row.where
    cells = [row.cells.get(name) for name in (*choice.texts, choice.label) if name]
    if is_empty(cells[0]) or is_empty(cells[-1]):
        return None
    for name in (name for name in UNUSED_COLUMNS if name not in choice.names):
        if not is_empty(row.cells.get(name)) and row.cells[name] != "[]":
            raise _unsupported(where, name)
    filled = [name for name in choice.extra if not is_empty(row.cells.get(name))]
    extra = {name: text_of(row.cells[name], where) for name in filled}
    system = [extra[name] for name in SYSTEM if name in extra]
    context = [name for name in CONTEXT if name in extra]

    if choice.label and not all(isinstance(cell, list) for cell in cells):
        *asked, answer = (text_of(cell, where) for cell in cells if not is_empty(cell))
        prompt = "\n\n".join([*system, *asked, *(extra[name] for name in context)])
        return {"prompt": prompt, "completion": answer}
    messages = [_message(turn, where) for cell in cells for turn in _turns(cell, where)]
    if len(messages) > MAX_TURNS:
        raise UsageError(
            f"{where}, has a chat of {len(messages):,} turns, and the limit is {MAX_TURNS:,}.",
            fix="Cut it into several chats.",
        )
    for name in context:
        if not any(extra[name] in each["content"] for each in messages):
            raise _unsupported(where, f"{name} beside its chat")
    first = [{"role": "system", "content": text} for text in system]
    messages = [*(each for each in first if each not in messages), *messages]
    answers = [each["content"] for each in messages[1:] if each["role"] == "assistant"]
    if not answers:
        raise _no_chat(where)
    return messages if all(map(str.strip, answers)) else None


def _turns(cell: object, where: str) -> list[dict[str, object]]:
    with contextlib.suppress(ValueError, RecursionError):
        turns = json.loads(cell) if isinstance(cell, str) else cell
        if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
            return turns
    raise _no_chat(where)


def _message(turn: dict[str, object], where: str) -> dict[str, str]:
    if name := next((name for name in _UNUSED_FIELDS if not is_empty(turn.get(name))), None):
        raise _unsupported(where, f"a turn with {name}")
    for name in ("weight", "train"):
        if turn.get(name) not in (None, 1):
            raise _unsupported(where, f"a turn with {name} {turn[name]}")
    role, content = turn.get("role") or turn.get("from"), turn.get("content")
    content = turn.get("value") if content is None else content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if others := [part for part in content if not isinstance(part.get("text"), str)]:
            raise _unsupported(where, f"a part of the type {others[0].get('type')}")
        content = "".join(part["text"] for part in content)
    if isinstance(role, str) and role.lower() not in _ROLES:
        raise _unsupported(where, f"a turn with the role {role}")
    if not isinstance(role, str) or not isinstance(content, str):
        raise _no_chat(where)
    return {"role": _ROLES[role.lower()], "content": content}


def _unsupported(where: str, what: str) -> UsageError:
    return UsageError(
        f"{where}, has {what}, which the text recipe cannot train on.",
        fix="Remove that, or write it out in a prompt and a completion as the model expects it.",
    )


def _no_chat(where: str) -> UsageError:
    return UsageError(
        f"{where}, is no chat with an answer.",
        fix="Give a list of objects with role and content, with an assistant's after the first. "
        "For a prompt, name its completion with label_column.",
    )

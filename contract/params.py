"""Parameters as readable JSON text that KFP, Argo and Kubernetes leave as it is."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from kfp_trainjob.contract.errors import UsageError

# All of a step's inputs share one 128 KiB argument, and the code may take half of it.
MAX_ENCODED_BYTES = 48 * 1024
MAX_DEPTH = 32

# A JSON object, whose shape its reader checks.
Object = dict[str, Any]

# The first character of what would be substituted: {{...}} by KFP and Argo, and $(NAME) and $$ by
# Kubernetes. kfp.local replaces python3, and KFP mounts a volume for a value with its workspace.
_SUBSTITUTED = re.compile(r"\{(?=\{)|\$(?=[$(])|(?<=python)3|(?<=/kfp)-(?=workspace)")


def plain(value: object, where: str, depth: int = 0) -> Any:
    """Return a value in JSON's types, or raise an error that names the part that does not fit."""
    if depth > MAX_DEPTH:
        raise UsageError(
            f"{where[:60]}... is nested more than {MAX_DEPTH} levels deep.", fix="Flatten it."
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(
            f"{where} is {value}, which JSON cannot carry.",
            fix=f'Pass the string "{value}" and call float() on it.',
        )
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise UsageError(f"{where} has the key {key!r}.", fix="Use strings for keys.")
        return {key: plain(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which cannot be sent to a job.",
        fix="Use None, booleans, numbers, strings, lists and dicts.",
    )


def encode(value: Mapping[str, object], *, multiline: bool = True) -> str:
    """Return JSON with one value on each line, so that a changed value is a one-line diff.

    It has no indentation, with which KFP's compiler would quote and re-wrap the whole text.
    """
    text = _escaped(_lines(value)) if multiline else ""
    if not text or _size(text) > MAX_ENCODED_BYTES:
        text = _escaped(json.dumps(value, separators=(",", ":")))
    if (size := _size(text)) > MAX_ENCODED_BYTES:
        raise UsageError(
            f"The step's arguments take {math.ceil(size / 1024)} KiB encoded, "
            f"and the limit is {MAX_ENCODED_BYTES // 1024} KiB.",
            fix="Put large values in a file in code=, or in storage.",
        )
    return text


def _lines(value: object) -> str:
    # A dict whose first key starts with $ is a marker of a template, and keeps to one line.
    if isinstance(value, Mapping) and value and not next(iter(value)).startswith("$"):
        items = (f"{json.dumps(key)}: {_lines(item)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + "\n}"
    if isinstance(value, list) and len(value) > 1:
        return "[\n" + ",\n".join(map(_lines, value)) + "\n]"
    return json.dumps(value)


def _escaped(text: str) -> str:
    """Outside its strings, JSON never holds any of these sequences."""
    return _SUBSTITUTED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _size(text: str) -> int:
    """KFP puts the text into a JSON string of its own."""
    return len(json.dumps(text))


def check_size(arguments: Mapping[str, object]) -> None:
    """Hold a step's arguments to the limit once the parameters' values are in them."""
    sizes = {
        name: _size(json.dumps(value, separators=(",", ":"), default=lambda _: 0))
        for name, value in arguments.items()
    }
    if (encoded := sum(sizes.values())) > MAX_ENCODED_BYTES:
        raise UsageError(
            f"With its parameters' values, the step's arguments take {math.ceil(encoded / 1024)} "
            f"KiB encoded, and the limit is {MAX_ENCODED_BYTES // 1024} KiB. The largest is "
            f"{max(sizes, key=sizes.__getitem__)}.",
            fix="Put large values in a file in code=, or in storage.",
        )


def decode(text: str, what: str) -> Object:
    """Read a JSON object, from `encode` or from someone who has loaded a component's YAML."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UsageError(f"The input {what!r} is not a JSON object.", fix='Write it as {"a": 1}.')
    return value


def map_leaves(value: object, change: Callable[[object], object]) -> Any:
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def restore_ints(value: object) -> Any:
    """Turn whole floats back into integers, since protobuf carries every number as a double."""

    def restore(leaf: object) -> object:
        if isinstance(leaf, float) and leaf.is_integer() and abs(leaf) <= 2**53:
            return int(leaf)
        return leaf

    return map_leaves(value, restore)

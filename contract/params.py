"""Parameters as base64 JSON, which neither KFP, Kubernetes nor a shell rewrites."""

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from kfp_trainjob.contract.errors import UsageError

# All of a step's inputs share one 128 KiB argument, and the code may take half of it.
MAX_ENCODED_BYTES = 48 * 1024
MAX_DEPTH = 32


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """`value` as JSON's types, or an error that says which part JSON would change."""
    if depth > MAX_DEPTH:
        raise UsageError(
            f"{where[:60]}... is nested more than {MAX_DEPTH} levels deep.", fix="Flatten it."
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(
            f"{where} is {value}, which JSON cannot carry.",
            fix=f'Pass the text "{value}" and call float() on it.',
        )
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise UsageError(f"{where} has the key {key!r}.", fix="Use text for keys.")
        return {key: plain(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which cannot travel to a job.",
        fix="Use None, booleans, numbers, text, lists and dicts.",
    )


def encode(value: Mapping[str, Any]) -> str:
    text = base64.b64encode(json.dumps(value, separators=(",", ":")).encode()).decode()
    if len(text) > MAX_ENCODED_BYTES:
        raise UsageError(
            f"The step's arguments take {math.ceil(len(text) / 1024)} KiB encoded, "
            f"and the limit is {MAX_ENCODED_BYTES // 1024} KiB.",
            fix="Put large values in a file in code=, or in storage.",
        )
    return text


def check_size(arguments: Mapping[str, Any]) -> None:
    """Hold a step's arguments to the limit once the parameters' values are in them."""
    sizes = {
        name: len(json.dumps(value, separators=(",", ":"), default=lambda _: 0))
        for name, value in arguments.items()
    }
    if (encoded := sum(sizes.values()) * 4 / 3) > MAX_ENCODED_BYTES:
        raise UsageError(
            f"With its parameters' values, the step's arguments take {math.ceil(encoded / 1024)} "
            f"KiB encoded, and the limit is {MAX_ENCODED_BYTES // 1024} KiB. The largest is "
            f"{max(sizes, key=sizes.__getitem__)}.",
            fix="Put large values in a file in code=, or in storage.",
        )


def decode(text: str, what: str) -> dict[str, Any]:
    """Reads what `encode` wrote, and plain JSON from people who load a component's YAML."""
    text = text.strip()
    try:
        value = json.loads(text if text.startswith("{") else base64.b64decode(text, validate=True))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UsageError(f"The input {what!r} is not a JSON object.", fix='Write it as {"a": 1}.')
    return value


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def restore_ints(value: Any) -> Any:
    """Undoes protobuf, which carries every number as a double."""

    def restore(leaf: Any) -> Any:
        whole = isinstance(leaf, float) and leaf.is_integer() and abs(leaf) <= 2**53
        return int(leaf) if whole else leaf

    return map_leaves(value, restore)

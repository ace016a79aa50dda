"""Lays a user's `patch` over a manifest."""

from typing import Any

# What tells the items of a list apart, where each has one.
_KEYS = ("manager", "name")
# Ours holds the job's mounts, so the user's are added to it.
_ADDED_TO = ("podSpecOverrides", "podTemplateOverrides", "tolerations")


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Dicts merge, None deletes, lists of named items merge by name, and the rest is replaced."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if isinstance(patch, list) and isinstance(base, list):
        if field in _ADDED_TO:
            return [*base, *patch]
        for key in _KEYS:
            if all(
                isinstance(item, dict) and isinstance(item.get(key), str) for item in base + patch
            ):
                return _by_key(base, patch, key)
    return patch


def _by_key(base: list[Any], patch: list[Any], key: str) -> list[Any]:
    items = {item[key]: item for item in base}
    for item in patch:
        items[item[key]] = merge(items.get(item[key]), item)
    return list(items.values())

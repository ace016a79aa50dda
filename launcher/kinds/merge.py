"""Merges a user's `patch` into a manifest."""

from kfp_trainjob.launcher.kube.objects import Object

# These keys identify the items of a list, if every item has one.
_KEYS = ("manager", "name")
# Our items in these lists, such as the job's mounts, must stay, so the user's are appended.
_ADDED_TO = ("podSpecOverrides", "podTemplateOverrides", "tolerations")


def merge(base: object, patch: Object) -> Object:
    """Dicts merge, None deletes, lists of named items merge by name, and the rest is replaced."""
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge_field(merged.get(key), value, key)
    return merged


def _merge_field(base: object, patch: object, field: str) -> object:
    if isinstance(patch, dict):
        return merge(base, patch)
    if isinstance(patch, list) and isinstance(base, list):
        if field in _ADDED_TO:
            return [*base, *patch]
        for key in _KEYS:
            if all(isinstance(e, dict) and isinstance(e.get(key), str) for e in base + patch):
                items = {item[key]: item for item in base}
                for item in patch:
                    items[item[key]] = merge(items.get(item[key]), item)
                return list(items.values())
    return patch

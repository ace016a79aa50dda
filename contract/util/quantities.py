"""Parses Kubernetes quantities, such as 500m and 16Gi."""

import re

_UNITS = {"": 1, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3}
_UNITS |= {unit: 1000 ** (power + 2) for power, unit in enumerate("MGTPE")}
_UNITS |= {f"{unit}i": 1024 ** (power + 1) for power, unit in enumerate("KMGTPE")}


def read(given: object) -> float | None:
    """Return the quantity as a number, or None if Kubernetes would refuse it."""
    found = re.fullmatch(r"\+?(\d+(?:\.\d*)?|\.\d+)(?:([eE][-+]?\d{1,2})|([a-zA-Z]*))", str(given))
    if not found or (found[3] or "") not in _UNITS:
        return None
    return float(found[1] + (found[2] or "")) * _UNITS[found[3] or ""]

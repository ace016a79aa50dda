"""The private API of Hugging Face's `datasets` that we use."""

from typing import Any


def fingerprint(dataset: Any) -> str:
    """Return the hash by which `datasets` keys its cache. It changes with the data."""
    return str(dataset._fingerprint)

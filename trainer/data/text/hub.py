"""Reads the splits of a dataset on the Hugging Face hub as tables."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.text import arrow_tables, tables
from kfp_trainjob.trainer.internals.datasets import fingerprint

if TYPE_CHECKING:
    from datasets import Dataset

SCHEME = "hf://"


def load(uri: str) -> tuple[str, list[tables.Table]]:
    """Return a stamp that changes with the data, and a table for each split."""
    import datasets

    name, _, config = uri.removeprefix(SCHEME).partition(":")
    try:
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # It raises whatever the hub's client does.
        raise UsageError(
            f"Cannot load {uri}: {str(error)[:500]}",
            fix="Write hf://OWNER/NAME or hf://OWNER/NAME:CONFIG. A private one needs $HF_TOKEN.",
        ) from error
    found = [
        arrow_tables.from_features(
            str(split), data.column_names, functools.partial(_items, data), data.features.to_dict()
        )
        for split, data in loaded.items()
    ]
    return str([fingerprint(data) for data in loaded.values()]), found


def _items(data: "Dataset", names: list[str]) -> Iterator[dict[str, object]]:
    return iter(data.select_columns(names)) if names else ({} for _ in range(len(data)))

"""Finds the checkpoints and exports under any folder of a storage."""

from collections.abc import Iterator
from dataclasses import dataclass

from kfp_trainjob.contract.records import MANIFEST
from kfp_trainjob.storage import series
from kfp_trainjob.storage.series import Entry
from kfp_trainjob.storage.store import Store

_MAX_DEPTH = 6


@dataclass(frozen=True)
class Found:
    store: Store
    entries: list[Entry]  # Those of a series, the newest first. Empty if it has a manifest itself.

    @property
    def folders(self) -> list[Store]:
        return [self.store.under(entry.name) for entry in self.entries[::-1]] or [self.store]


def search(store: Store, depth: int = _MAX_DEPTH) -> Iterator[Found]:
    names = store.children()
    if entries := series.entries_among(names):
        yield Found(store, entries)
    elif MANIFEST in names:
        yield Found(store, [])
    elif depth:
        # What a running job or a local run keeps there is neither.
        passed = {"runs/", "aliases/", "retrain/"} if "checkpoints/" in names else set()
        if "work/" in names and "identity.json" in store.children("work"):
            passed.add("work/")
        for name in names:
            if name.endswith("/") and not name.startswith(".") and name not in passed:
                yield from search(store.under(name[:-1]), depth - 1)

"""Removes whole results of earlier runs: exports, and jobs' checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from kfp_trainjob.contract import layout
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.contract.records import MANIFEST
from kfp_trainjob.storage import aliases, checkpoints, marks, parallel, series
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.store import Store, open_store


def prune(
    storage: Store, is_unwanted: Callable[[Committed], bool], *, dry_run: bool = False
) -> Iterator[str]:
    """Yields each URI that it removes.

    What an alias names or lately named stays. So does the checkpoint of an export that stays, and
    what a checkpoint that stays was started from, since reproducing it needs that.
    """
    exports, finals = _results(storage, "exports", ""), _results(storage, "checkpoints", "/final")
    named = _named(storage)
    kept = [each for each in exports if each.manifest.digest in named or not is_unwanted(each)]
    needed = named | _ancestors([*kept, *(each for each in finals if not is_unwanted(each))])
    for export in exports:
        if export.manifest.digest in needed or not is_unwanted(export):
            continue
        if dry_run or _remove_unless_named(storage, export):
            yield export.store.uri
        else:
            needed |= _ancestors([export])
    for final in finals:
        if final.manifest.digest not in needed and is_unwanted(final):
            if not dry_run:
                remove_series(storage, final)
                _remove(final)
                _job(storage, final).remove_empty_folders()
            yield final.store.uri


def digests(storage: Store) -> set[str]:
    results = [*_results(storage, "exports", ""), *_results(storage, "checkpoints", "/final")]
    return {result.manifest.digest for result in results}


def remove_series(storage: Store, final: Committed) -> None:
    """The saves that a finished job made on its way, but for one that has been exported."""
    steps = _job(storage, final).under("steps")
    if not (entries := series.entries(steps)):
        return
    folders = [steps.under(entry.name) for entry in entries]
    spared = list(filter(is_exported, folders))
    for folder in folders:
        if folder not in spared:
            series.remove(folder)
    if not spared:
        steps.clear(layout.CLAIMS)
        steps.remove_empty_folders()


def is_exported(save: Store) -> bool:
    """Whether an export in its storage was made from this checkpoint of a series, and needs it."""
    home, found, rest = save.uri.rpartition("/checkpoints/")
    # By the end of the path, as the storage may have been moved.
    return bool(found) and any(uri.endswith(found + rest) for uri in _sources(home))


@functools.cache
def _sources(storage: str) -> list[str]:
    exports = _results(open_store(storage), "exports", "")
    return [export.source.uri for export in exports]


def _job(storage: Store, final: Committed) -> Store:
    return storage.under(f"checkpoints/{final.store.uri.split('/')[-2]}")


def _results(storage: Store, folder: str, inside: str) -> list[Committed]:
    def read(name: str) -> Committed | None:
        store = storage.under(f"{folder}/{name[:-1]}{inside}")
        with contextlib.suppress(IntegrityError, UsageError):  # Left for someone to look at.
            if manifest := checkpoints.read_manifest(store):
                return Committed(store, manifest)
        return None

    names = [name for name in storage.children(folder) if name.endswith("/")]
    return list(filter(None, parallel.each(read, names, threads=16)))


def _named(storage: Store) -> set[str]:
    return {
        move.model.digest for each in aliases.all_in(storage) for move in each.protected_moves()
    }


def _ancestors(results: list[Committed]) -> set[str]:
    details = [result.manifest.details for result in results]
    links = [link for d in details for link in (d.source, d.provenance.parent)]
    return {link.digest for link in links if link}


def _remove_unless_named(storage: Store, export: Committed) -> bool:
    digest = export.manifest.digest
    with marks.marked(storage, marks.DOOMED, digest):
        # In this order: a promotion lets go only after its move.
        if marks.is_marked(storage, marks.HELD, digest) or digest in _named(storage):
            return False
        export.store.delete(MANIFEST)
    _remove(export)
    return True


def _remove(result: Committed) -> None:
    """Its own files alone, and the manifest first, so that the rest is never taken for damage."""
    result.store.delete(MANIFEST)
    parallel.each(result.store.delete, result.manifest.files, threads=8)
    result.store.remove_empty_folders()

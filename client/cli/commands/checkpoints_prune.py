"""`kfp-trainjob checkpoints prune`."""

import argparse
import collections
import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence

from kfp_trainjob.contract import layout
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util import durations
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import Store, open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, fence, retention, series
from kfp_trainjob.storage.checkpoints.discovery import Found
from kfp_trainjob.storage.checkpoints.series import Entry
from kfp_trainjob.storage.registry import pruning
from kfp_trainjob.storage.registry.inventory import Item
from kfp_trainjob.storage.registry.pruning import Pruner, Save


def prune(top: Store, searched: Sequence[Found], options: argparse.Namespace) -> None:
    if options.keep < 1:
        raise UsageError(f"--keep is {options.keep}.", fix="Keep 1 or more: the last always stays.")
    removed = []
    for uri in _removals(top, searched, options):
        removed.append(uri)
        if not options.json:
            more = ", with any saves of its job" if uri.endswith(f"/{layout.FINAL}") else ""
            print(f"{'Would remove' if options.dry_run else 'Removed'} {uri}{more}", flush=True)
    if options.json:
        print(json.dumps(removed))
    elif not removed:
        logger.info("There is nothing to prune.")
    left = {each.store.uri for each in searched if each.leftover in ("job", "export")}
    if left := left - set(removed):
        logger.info(
            f"Kept {count(len(left), 'unfinished result')}, such as {min(left)}. --older-than with "
            "--unfinished removes those that nothing needs, once they have been idle for that long "
            "and for 15 minutes. Their runs then cannot resume."
        )


def _removals(top: Store, searched: Sequence[Found], options: argparse.Namespace) -> Iterator[str]:
    rules = {top.uri: _by_age(top, searched, options)} if options.older_than is not None else {}
    if options.unfinished and not rules:
        raise UsageError("--unfinished needs --older-than.", fix="Add one, as in --older-than 30d.")
    saves: dict[str | None, list[Save]] = collections.defaultdict(list, {uri: [] for uri in rules})
    for found in searched:
        if found.problem:
            logger.warning(f"{found.problem}")
        elif found.entries and (expendable := _expendable(found.store, options.keep)):
            position = layout.locate(found.store.uri)
            saves[position.storage if position else None] += expendable
        elif found.leftover == "work" and _has_finished(found.store):
            if not options.dry_run:
                found.store.clear("")
            yield found.store.uri
    for uri, own in saves.items():
        pruner = Pruner(open_store(uri) if uri else None)
        yield from pruner.prune(own, rules.get(uri or "", lambda _: False), dry_run=options.dry_run)


def _has_finished(work: Store) -> bool:
    """The work folder may hold the only good copy of what the job wrote."""
    final = open_store(f"{work.uri.rpartition('/')[0]}/{layout.FINAL}")
    with contextlib.suppress(Error):
        return bool(commit_protocol.read_manifest(final)) and not commit_protocol.damage_of(final)
    return False


def _expendable(store: Store, keep: int) -> list[Save]:
    # Those that stay are read in full first, or a damaged one could take a good one's place.
    @functools.cache
    def is_good(entry: Entry) -> bool:
        if problem := commit_protocol.damage_of(store.under(entry.name)):
            logger.warning(f"{problem}")
        return not problem

    statuses = retention.read_statuses(store, {})
    live = max([fence.newest(store.under(layout.CLAIMS)), *(e.generation for e in statuses)])
    if not retention.prunable(statuses, keep, live):
        return []
    entries = [
        entry
        for entry in retention.prunable(statuses, keep, live, is_good)
        if statuses[entry].state != "unfinished" or series.own_files(store.under(entry.name))
    ]
    return pruning.saves_of(store, statuses, entries)


def _by_age(
    storage: Store, searched: Sequence[Found], options: argparse.Namespace
) -> Callable[[Item], bool]:
    if (seconds := durations.read(options.older_than)) is None:
        raise UsageError(
            f"--older-than is {options.older_than!r}.",
            fix="Give a time with its unit, such as 30d.",
        )
    if not {f"{layout.CHECKPOINTS}/", f"{layout.EXPORTS}/"} & set(storage.children()):
        raise UsageError(
            f"{storage.uri} is not a whole storage, so its aliases cannot be seen.",
            fix="With --older-than, give the folder that holds checkpoints/ and exports/.",
        )
    leftovers = {each.store.uri for each in searched if each.leftover and options.unfinished}
    now = time.time()

    def is_old(item: Item) -> bool:
        if item.is_unfinished:
            is_leftover = storage.under(item.path).uri in leftovers
            return is_leftover and pruning.is_idle(storage, item, seconds)
        return item.created is not None and now - item.created > seconds

    return is_old

"""Decides which checkpoints of a series may be pruned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends.base import Store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.storage.checkpoints.series import Entry


@dataclass(frozen=True)
class SaveStatus:
    state: str  # "committed", "unfinished", "damaged", or "newer" for a format that we cannot read
    score: float | None = None
    higher_is_better: bool | None = None
    created: float | None = None


def status_of(store: Store, entry: Entry) -> SaveStatus:
    try:
        manifest = commit_protocol.read_manifest(store.under(entry.name))
    except IntegrityError:
        return SaveStatus("damaged")
    except UsageError:
        return SaveStatus("newer")
    if manifest is None:
        return SaveStatus("unfinished")
    details = manifest.details
    created = checkpoint_manifest.seconds_of(details.created)
    return SaveStatus("committed", details.score, details.direction, created)


def by_score(statuses: Mapping[Entry, SaveStatus], *, higher_is_better: bool) -> list[Entry]:
    """Return the scored saves, best first. Among equal scores, the earlier save comes first."""
    sign = -1 if higher_is_better else 1
    scored = [(sign * s.score, entry) for entry, s in statuses.items() if s.score is not None]
    return [entry for _, entry in sorted(scored)]


def _may_be_best(
    statuses: Mapping[Entry, SaveStatus], is_good: Callable[[Entry], bool]
) -> set[Entry | None]:
    """Return the best save, or both extremes unless all scored saves agree on a direction."""
    said = {each.higher_is_better for each in statuses.values() if each.score is not None}
    directions = [True, False] if None in said else map(bool, said)
    ranked = (by_score(statuses, higher_is_better=higher) for higher in directions)
    return {next(filter(is_good, entries), None) for entries in ranked}


def prunable(
    statuses: Mapping[Entry, SaveStatus],
    keep: int,
    generation: int,
    is_good: Callable[[Entry], bool] = lambda _: True,
) -> list[Entry]:
    """Return all saves but the last `keep` good ones and the best. `generation` is the live one."""
    doomed, kept, newest = [], 0, max(statuses, default=None)
    best = _may_be_best(statuses, is_good)
    for entry in sorted(statuses, reverse=True):
        state = statuses[entry].state
        if entry.generation > generation or state == "newer" or entry in best:
            kept += entry in best
        elif state == "unfinished":
            # The live generation writes one at a time, so only its newest may be under way.
            if entry.generation < generation or entry != newest:
                doomed.append(entry)
        elif kept >= keep:
            doomed.append(entry)
        elif state == "committed" and is_good(entry):
            kept += 1
    return doomed


def read_statuses(store: Store, known: Mapping[Entry, SaveStatus]) -> dict[Entry, SaveStatus]:
    """Return each save's status. A manifest never changes, so a known one is not read again."""
    settled = {entry: each for entry, each in known.items() if each.state != "unfinished"}
    entries = series.entries(store)
    new = [entry for entry in entries if entry not in settled]
    looks = parallel.each(lambda entry: status_of(store, entry), new, threads=16)
    settled.update(zip(new, looks, strict=True))
    return {entry: settled[entry] for entry in entries}

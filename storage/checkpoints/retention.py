"""Which checkpoints of a series can go."""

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
    return SaveStatus(
        "committed",
        details.score,
        details.direction,
        checkpoint_manifest.seconds_of(details.created),
    )


def by_merit(standings: Mapping[Entry, SaveStatus], *, higher_is_better: bool) -> list[Entry]:
    """The best first. Of equals, the earlier."""
    sign = -1 if higher_is_better else 1
    scored = [(sign * s.score, entry) for entry, s in standings.items() if s.score is not None]
    return [entry for _, entry in sorted(scored)]


def _may_be_best(
    standings: Mapping[Entry, SaveStatus], is_good: Callable[[Entry], bool]
) -> set[Entry | None]:
    """Both extremes, unless all the saves that have a score agree on a direction."""
    said = {each.higher_is_better for each in standings.values() if each.score is not None}
    directions = [True, False] if None in said else map(bool, said)
    ranked = (by_merit(standings, higher_is_better=higher) for higher in directions)
    return {next(filter(is_good, entries), None) for entries in ranked}


def prunable(
    standings: Mapping[Entry, SaveStatus],
    keep: int,
    generation: int,
    is_good: Callable[[Entry], bool] = lambda _: True,
) -> list[Entry]:
    """All but the last `keep` good ones and the best good one. `generation` is the live one."""
    doomed, kept, newest = [], 0, max(standings, default=None)
    best = _may_be_best(standings, is_good)
    for entry in sorted(standings, reverse=True):
        state = standings[entry].state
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


def survey(store: Store, known: Mapping[Entry, SaveStatus]) -> dict[Entry, SaveStatus]:
    """A manifest never changes, so only what is new or unfinished is read."""
    settled = {entry: each for entry, each in known.items() if each.state != "unfinished"}
    entries = series.entries(store)
    new = [entry for entry in entries if entry not in settled]
    looks = parallel.each(lambda entry: status_of(store, entry), new, threads=16)
    settled.update(zip(new, looks, strict=True))
    return {entry: settled[entry] for entry in entries}

"""The finished retrainings for an alias: what each was given, and what it left in the storage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kfp_trainjob.contract import layout
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage import pruning
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.ledger import Ledger, Record
from kfp_trainjob.storage.store import Store


@dataclass(frozen=True, kw_only=True)
class Retraining(Record):
    fingerprint: dict[str, str]  # Digests of all that reached its job.
    promoted: bool = False
    results: list[str] = field(default_factory=list)  # Digests of its export and its checkpoint.

    KIND = "run"
    ALWAYS_WRITTEN = ("run_id", "reason", "promoted", "results")


def of(storage: Store, alias: str) -> Ledger[Retraining]:
    return Ledger(storage.under(f"{layout.RETRAININGS}/{alias}"), Retraining)


def record(storage: Store, alias: str, exported: Committed, run: Retraining) -> None:
    ledger, source = of(storage, alias), exported.source
    run = replace(run, results=[exported.manifest.digest, source.digest])
    while True:
        last = ledger.last()
        if (last and last.results == run.results) or ledger.add(last, run):
            break
    with contextlib.suppress(UsageError):
        pruning.remove_series(storage, exported.relative(source))


def prune(storage: Store, alias: str, keep: int) -> Iterator[str]:
    """Only what these runs made, since other pipelines may share the storage."""
    ledger = of(storage, alias)
    older = list(filter(None, map(ledger.read, ledger.numbers()[:-keep])))
    if not older:
        return
    unwanted = {digest for run in older for digest in run.results}
    yield from pruning.prune(storage, lambda result: result.manifest.digest in unwanted)
    left = pruning.digests(storage)
    for run in older:
        if left.isdisjoint(run.results):
            ledger.delete(run.number)

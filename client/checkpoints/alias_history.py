"""Lists aliases and their moves, and rolls an alias back."""

from dataclasses import dataclass

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.registry import aliases, promotion
from kfp_trainjob.storage.registry.aliases import Alias, Move


@dataclass(frozen=True)
class MoveSummary:
    alias: str
    move: int
    uri: str
    created: str
    action: str
    metric: str
    reason: str
    run_id: str
    score: float | None


def current_moves(storage: str) -> list[MoveSummary]:
    return [_summary(alias, alias.current()) for alias in aliases.all_in(open_store(storage))]


def history(name: str) -> list[MoveSummary]:
    alias = _open(name)
    alias.current()  # It raises if the alias does not exist.
    return [_summary(alias, move) for move in map(alias.read, alias.numbers()) if move]


def rollback(name: str, to: int | None) -> MoveSummary:
    alias = _open(name)
    return _summary(alias, promotion.rollback(alias, to))


def _open(name: str) -> Alias:
    alias = Alias(open_store(name if "/" in name else f"alias://{name}"))
    if not alias.is_in_place:
        raise UsageError(f"{name} is not an alias.", fix="Give its name, or STORAGE/aliases/NAME.")
    return alias


def _summary(alias: Alias, move: Move) -> MoveSummary:
    recorded = (move.created, move.action, move.metric, move.reason, move.run_id)
    score = move.scores.get(move.metric)
    return MoveSummary(alias.name, move.number, alias.uri_of(move), *recorded, score)

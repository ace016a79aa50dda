"""The actions of `kfp-trainjob checkpoints` that are about aliases."""

import argparse
import json
from typing import Any

from kfp_trainjob.client.cli import tables
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.registry import aliases, promotion
from kfp_trainjob.storage.registry.aliases import Alias, Move


def list_all(uri: str, options: argparse.Namespace) -> None:
    rows = [_row(alias, alias.current()) for alias in aliases.all_in(open_store(uri))]
    if rows or options.json:
        _show(rows, ["alias", "move", "created", "metric", "score", "uri"], options)
    else:
        logger.info(f"There are no aliases in {uri}.")


def history(name: str, options: argparse.Namespace) -> None:
    alias = _open(name)
    alias.current()
    rows = [_row(alias, move) for move in map(alias.read, alias.numbers()) if move]
    _show(rows, ["move", "created", "action", "metric", "score", "uri", "reason"], options)


def rollback(name: str, options: argparse.Namespace) -> None:
    alias = _open(name)
    row = _row(alias, promotion.rollback(alias, options.to))
    print(json.dumps(row) if options.json else f"{alias.name} names {row['uri']}")


def _open(name: str) -> Alias:
    alias = Alias(open_store(name if "/" in name else f"alias://{name}"))
    if not alias.is_in_place:
        raise UsageError(f"{name} is not an alias.", fix="Give its name, or STORAGE/aliases/NAME.")
    return alias


def _row(alias: Alias, move: Move) -> dict[str, Any]:
    row = {"alias": alias.name, "move": move.number, "uri": alias.uri_of(move)}
    names = ("created", "action", "metric", "reason", "run_id")
    return row | {n: getattr(move, n) for n in names} | {"score": move.scores.get(move.metric)}


def _show(rows: list[dict[str, Any]], columns: list[str], options: argparse.Namespace) -> None:
    if not options.json:
        rows = [{**row, "score": f"{row['score']:.4g}"} for row in rows]
    tables.show(rows, columns, as_json=options.json)

"""Moves an alias: forward when a judge agrees, and back when a person says so."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage import checkpoints, marks
from kfp_trainjob.storage.aliases import Alias
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.ledger import Record
from kfp_trainjob.storage.store import open_store


def promote(
    alias: Alias, model: Committed, judge: Callable[[Record | None], Record | None]
) -> Record | None:
    """`judge` is given the last move, and returns the next one's fields or None for a refusal.

    It is asked again whenever another run has moved the alias meanwhile.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        while True:
            last = alias.last()
            if last and last["model"]["digest"] == model.manifest.digest:
                return last
            if (fields := judge(last)) is None:
                return None
            if not is_held:
                stack.enter_context(_held(alias, model))
                is_held = True
            own = {"action": "promote", "previous": last and last["number"]}
            named = alias.reference(model.store.uri, model.manifest.digest)
            if move := alias.add(last, {**fields, **own, "model": named}):
                return move


def rollback(alias: Alias, to: int | None = None) -> Record:
    """A rollback takes the place of the move that it returns to, so a second goes further back."""
    last = alias.current()
    number = last["previous"] if to is None else to
    if number is None or (earlier := alias.read(number)) is None:
        raise UsageError(
            f"The alias {alias.name} has no {'earlier model' if to is None else f'move {to}'}.",
            fix=f"`kfp-trainjob checkpoints history {alias.name}` lists its moves, for --to.",
        )
    if earlier["model"] == last["model"]:
        return last
    fields = {**earlier, "action": "rollback", "reason": f"Rolled back to move {number}."}
    with _held(alias, Committed.named_by(alias, earlier)):
        move = alias.add(last, {**fields, "run_id": ""})
    if move is None:
        raise UsageError(
            f"The alias {alias.name} was moved meanwhile, so it was not rolled back.",
            fix="Look at its history, and try again.",
        )
    return move


@contextlib.contextmanager
def _held(alias: Alias, model: Committed) -> Iterator[None]:
    storage, digest = open_store(alias.storage), model.manifest.digest
    with marks.marked(storage, marks.HELD, digest):
        while marks.is_marked(storage, marks.DOOMED, digest):
            time.sleep(0.2)
        if checkpoints.read_manifest(model.store) is None:
            raise UsageError(f"{model.store.uri} has just been pruned.", fix="Export it again.")
        with tempfile.TemporaryDirectory() as scratch:
            model.verify(Path(scratch))
        yield

"""Moves an alias: promotes a model to it, or rolls it back."""

import contextlib
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import holds
from kfp_trainjob.storage.registry.aliases import Alias, Move


def promote(
    alias: Alias, model: Committed, judge: Callable[[Move | None], Move | None]
) -> Move | None:
    """Move an alias to a model if `judge` accepts it, and return the move.

    `judge` gets the last move, and returns the next one or None to refuse. It is called again
    whenever another run has moved the alias meanwhile.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        while True:
            last = alias.last()
            if last and last.model.digest == model.manifest.digest:
                return last
            if (proposed := judge(last)) is None:
                return None
            if not is_held:
                stack.enter_context(_held(alias, model))
                is_held = True
            if move := alias.add(last, replace(proposed, previous=last.number if last else None)):
                return move


def rollback(alias: Alias, to: int | None = None) -> Move:
    """Repeat an earlier move. A second rollback goes further back, and does not undo the first."""
    last = alias.current()
    number = last.previous if to is None else to
    if number is None or (earlier := alias.read(number)) is None:
        raise UsageError(
            f"The alias {alias.name} has no {'earlier model' if to is None else f'move {to}'}.",
            fix=f"`kfp-trainjob checkpoints history {shlex.quote(alias.store.uri)}` lists its "
            "moves, for --to.",
        )
    if earlier.model == last.model:
        return last
    reason = f"Rolled back to move {number}."
    with _held(alias, Committed.named_by(alias, earlier)):
        move = alias.add(last, replace(earlier, action="rollback", reason=reason, run_id=""))
    if move is None:
        raise UsageError(
            f"The alias {alias.name} was moved meanwhile, so it was not rolled back.",
            fix="Look at its history, and try again.",
        )
    return move


@contextlib.contextmanager
def _held(alias: Alias, model: Committed) -> Iterator[None]:
    with holds.held(open_store(alias.storage), model.store.uri):
        if commit_protocol.read_manifest(model.store) is None:
            raise UsageError(f"{model.store.uri} has just been pruned.", fix="Export it again.")
        with tempfile.TemporaryDirectory() as scratch:
            model.verify(Path(scratch))
        yield

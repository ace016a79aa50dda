"""Creates a file exactly once on a store that has no atomic create, by electing one writer.

A writer goes ahead only when a listing, made after its own ticket was written, shows no other. Of
two such writers, the one that listed later would have seen the other's ticket.
"""

import contextlib
import posixpath
import random
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import StorageError

if TYPE_CHECKING:
    from kfp_trainjob.storage.backends.base import Store

# A ticket that stays this long belongs to a dead writer. A live one gives up after half as long.
TICKET_SECONDS = 20.0
MAX_BYTES = 2**20
_jitter = random.Random()  # The global generator belongs to the user's training.


class _TurnIsOver(Exception):
    pass


def create(store: "Store", name: str, put: Callable[[Callable[[], None]], None]) -> None:
    """Return once the file exists. `put` writes it, and calls its argument just before each try."""
    folder, prefix = posixpath.dirname(name), f".ticket-{posixpath.basename(name)}-"
    first_seen: dict[str, float] = {}

    def living_tickets() -> set[str]:
        now = time.monotonic()
        found = {posixpath.join(folder, n) for n in store.children(folder) if n.startswith(prefix)}
        dead = {each for each in found if now - first_seen.setdefault(each, now) > TICKET_SECONDS}
        for ticket in dead:
            store.delete(ticket)
        return found - dead

    while store.read(name, MAX_BYTES) is None:
        own = posixpath.join(folder, prefix + uuid.uuid4().hex)
        deadline = time.monotonic() + TICKET_SECONDS / 2

        def check_turn(deadline: float = deadline) -> None:
            if time.monotonic() > deadline:
                raise _TurnIsOver

        try:
            store.write(own, b"")
            # The lowest ticket waits for the others to yield, so that they do not all yield.
            while (others := living_tickets() - {own}) and own < min(others):
                check_turn()
                time.sleep(0.02)
            if not others:
                if store.read(name, MAX_BYTES) is None:
                    put(check_turn)
                return
        except _TurnIsOver:
            pass
        finally:
            with contextlib.suppress(StorageError):
                store.delete(own)
        time.sleep(_jitter.uniform(0.05, 0.3))

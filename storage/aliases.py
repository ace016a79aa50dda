"""A name for an export, kept as the list of its moves. The last move says what it names now."""

import posixpath

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.storage.ledger import Ledger, Record
from kfp_trainjob.storage.store import Store, open_store

# How far back pruning leaves an alias able to go.
PROTECTED_MOVES = 10


class Alias(Ledger):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "move")
        folder, self.name = posixpath.split(store.uri)
        self.storage = posixpath.dirname(folder)
        self.is_in_place = posixpath.basename(folder) == uris.ALIASES

    @classmethod
    def named(cls, storage: Store, name: str) -> "Alias":
        return cls(storage.under(f"{uris.ALIASES}/{uris.alias_name(name)}"))

    def current(self) -> Record:
        if (move := self.last()) is None:
            known = [alias.name for alias in all_in(open_store(self.storage))]
            raise UsageError(
                f"There is no alias {self.name!r} in {self.storage}.",
                fix=choices(self.name, known) if known else "A promote step sets the first one.",
            )
        return move

    def reference(self, uri: str, digest: str) -> Record:
        """Relative where it can be, so that a storage may be copied or mounted elsewhere."""
        return {"path": uri.removeprefix(f"{self.storage}/"), "digest": digest}

    def uri_of(self, move: Record) -> str:
        path: str = move["model"]["path"]
        return path if path.startswith("/") or "://" in path else f"{self.storage}/{path}"

    def recent(self) -> list[Record]:
        """The moves that it stands on and that a rollback leads to, and the last ones made."""
        moves = {n: self.read(n) for n in self.numbers()[-PROTECTED_MOVES - 1 :]}
        move = moves[max(moves)] if moves else None
        for _ in range(PROTECTED_MOVES):
            if move and (number := move["previous"]):
                move = moves[number] = moves.get(number) or self.read(number)
        return [move for move in moves.values() if move]


def all_in(storage: Store) -> list[Alias]:
    names = [n[:-1] for n in storage.children(uris.ALIASES) if n.endswith("/") and n[0] != "."]
    found = [Alias(storage.under(f"{uris.ALIASES}/{name}")) for name in names]
    return [alias for alias in found if alias.numbers()]

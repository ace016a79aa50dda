"""Fences off an attempt that should be dead, so that it cannot harm its replacement.

Attempt numbers start again when a job is deleted, so writers are ordered in the storage itself:
each claims the next generation, and looks for a later claim before every change that counts.
"""

import uuid

from kfp_trainjob.contract.errors import Superseded
from kfp_trainjob.storage.backends.base import Store


class Fence:
    def __init__(self, claims: Store, floor: int = 0) -> None:
        """`floor` is the highest generation that the stored work shows."""
        self._claims = claims
        self.generation = max(newest(claims), floor)

    def claim(self) -> int:
        """Claim the next generation. Raise `Superseded` if a later attempt has already done so."""
        if not self._claims.create(name_of(self.generation + 1), uuid.uuid4().hex.encode()):
            raise self._superseded()
        self.generation += 1
        return self.generation

    def check(self) -> None:
        if newest(self._claims) > self.generation:
            raise self._superseded()

    def _superseded(self) -> Superseded:
        return Superseded(
            f"Another attempt has taken over {self._claims.uri.rpartition('/')[0]}, "
            "so this one stores nothing more.",
            fix="If both are meant to run, give each its own location.",
        )


def name_of(generation: int) -> str:
    return f"{generation:06}"


def newest(claims: Store) -> int:
    return max((int(name) for name in claims.children() if name.isdecimal()), default=0)

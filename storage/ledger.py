"""Numbered records that never change. Of writers who saw the same last one, one adds the next."""

import re
import uuid
from typing import Any

from kfp_trainjob.contract import records
from kfp_trainjob.contract.errors import IntegrityError
from kfp_trainjob.storage.store import Store

FORMAT_VERSION = 1
_MAX_BYTES = 2**20

Record = dict[str, Any]


class Ledger:
    def __init__(self, store: Store, kind: str) -> None:
        self.store, self._kind = store, kind

    def numbers(self) -> list[int]:
        names = self.store.children()
        found = (re.fullmatch(rf"{self._kind}-(\d{{6,12}})\.json", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def read(self, number: int) -> Record | None:
        uri = f"{self.store.uri}/{self._name(number)}"

        def damaged(why: str) -> IntegrityError:
            return IntegrityError(
                f"{uri} is damaged: {why}.",
                fix="Restore it from a copy, or delete it to go back to the record before it.",
            )

        content = self.store.read(self._name(number), _MAX_BYTES)
        if content is None:
            return None
        return {**records.unsealed(content, uri, FORMAT_VERSION, damaged), "number": number}

    def last(self) -> Record | None:
        return next(filter(None, map(self.read, reversed(self.numbers()))), None)

    def add(self, after: Record | None, fields: Record) -> Record | None:
        """None if someone else has added one since `after`."""
        number = after["number"] + 1 if after else 1
        own = {"format_version": FORMAT_VERSION, "kind": self._kind, "number": number}
        # The id tells two writers of the same record apart.
        record = {**fields, **own, "created": records.now(), "id": uuid.uuid4().hex}
        return record if self.store.create(self._name(number), records.sealed(record)) else None

    def delete(self, number: int) -> None:
        self.store.delete(self._name(number))

    def _name(self, number: int) -> str:
        return f"{self._kind}-{number:06}.json"

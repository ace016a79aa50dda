"""An append-only list of numbered records. Among concurrent writers, only one adds the next."""

import re
import uuid
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import IntegrityError
from kfp_trainjob.contract.util.typed_json import JsonObject, ShapeError
from kfp_trainjob.storage.backends.base import Store

FORMAT_VERSION = 1
_MAX_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Record(JsonObject):
    KIND: ClassVar[str]

    run_id: str = ""
    reason: str = ""
    # The ledger sets these.
    number: int = 0
    created: str = ""
    id: str = ""  # It tells two writers of the same record apart.


R = TypeVar("R", bound=Record)


class Ledger(Generic[R]):
    def __init__(self, store: Store, kind: type[R]) -> None:
        self.store, self._kind = store, kind

    def numbers(self) -> list[int]:
        names = self.store.children()
        found = (re.fullmatch(rf"{self._kind.KIND}-(\d{{6,12}})\.json", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def read(self, number: int) -> R | None:
        uri = f"{self.store.uri}/{self._name(number)}"

        def damaged(why: str) -> IntegrityError:
            return IntegrityError(
                f"{uri} is damaged: {why}.",
                fix="Restore it from a copy, or delete it to go back to the record before it.",
            )

        content = self.store.read(self._name(number), _MAX_BYTES)
        if content is None:
            return None
        body = checkpoint_manifest.unsealed(content, uri, FORMAT_VERSION, damaged)
        try:
            return self._kind.from_json({**body, "number": number})
        except ShapeError as error:
            raise damaged(str(error)) from error

    def last(self) -> R | None:
        return next(filter(None, map(self.read, reversed(self.numbers()))), None)

    def add(self, after: R | None, record: R) -> R | None:
        """Return the record as it was stored, or None if someone has added one since `after`."""
        number = after.number + 1 if after else 1
        created = checkpoint_manifest.now()
        record = replace(record, number=number, created=created, id=uuid.uuid4().hex)
        body = {**record.to_json(), "format_version": FORMAT_VERSION, "kind": record.KIND}
        is_added = self.store.create(self._name(number), checkpoint_manifest.sealed(body))
        return record if is_added else None

    def delete(self, number: int) -> None:
        self.store.delete(self._name(number))

    def _name(self, number: int) -> str:
        return f"{self._kind.KIND}-{number:06}.json"

"""Dataclasses that are read from stored JSON, and written back as they were."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

Self = TypeVar("Self", bound="JsonObject")


class ShapeError(ValueError):
    """The JSON does not have the fields or types of its dataclass."""


@dataclass(frozen=True, kw_only=True)
class JsonObject:
    """A field at its default is left out of new JSON, unless it is in `ALWAYS_WRITTEN`."""

    ALWAYS_WRITTEN: ClassVar[tuple[str, ...]] = ()
    # Digests cover the JSON, so nulls and the fields of later releases must survive a rewrite.
    _stored: Mapping[str, object] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_json(cls: type[Self], stored: object, name: str = "record") -> Self:
        if not isinstance(stored, dict):
            raise ShapeError(f"its {name} is a {type(stored).__name__}")
        values, kind = {}, typing.cast(type, cls)
        for key, (hint, default) in _fields(kind).items():
            if stored.get(key) is not None:
                values[key] = _decode(hint, stored[key], key)
            elif default is dataclasses.MISSING:
                raise ShapeError(f"its {name} has no {key}")
        return cls(**values, _stored=stored)

    def to_json(self) -> dict[str, Any]:
        found = dict(self._stored or {})
        for key, (_, default) in _fields(typing.cast(type, type(self))).items():
            is_expected = self._stored is None and key in self.ALWAYS_WRITTEN
            value = getattr(self, key)
            if value != default or is_expected or found.get(key) is not None:
                found[key] = _encode(value)
        return found


@functools.cache
def _fields(cls: type) -> dict[str, tuple[object, object]]:
    """Return the type and the default of each field."""
    hints, found = typing.get_type_hints(cls), {}
    for each in dataclasses.fields(cls):
        default = each.default_factory() if callable(each.default_factory) else each.default
        found[each.name] = hints[each.name], default
    del found["_stored"]
    return found


def _decode(hint: Any, value: Any, name: str) -> Any:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        members = [each for each in typing.get_args(hint) if each is not types.NoneType]
        hint = next((each for each in members if each is type(value)), members[0])
    kind = typing.get_origin(hint) or hint
    if hint is Any:
        return value
    if issubclass(kind, JsonObject):
        return kind.from_json(value, name)
    accepted: Any = int | float if kind is float else kind
    if not isinstance(value, accepted):
        raise ShapeError(f"its {name} is a {type(value).__name__}")
    inner = typing.get_args(hint)[-1] if kind in (dict, list) else None
    if type(inner) is type and issubclass(inner, JsonObject):
        if kind is list:
            return [inner.from_json(each, name) for each in value]
        return {key: inner.from_json(each, key) for key, each in value.items()}
    return value


def _encode(value: object) -> object:
    if isinstance(value, JsonObject):
        return value.to_json()
    if isinstance(value, dict) and any(isinstance(each, JsonObject) for each in value.values()):
        return {key: _encode(each) for key, each in value.items()}
    if isinstance(value, list) and any(isinstance(each, JsonObject) for each in value):
        return list(map(_encode, value))
    return value

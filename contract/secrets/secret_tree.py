"""Finds secrets among nested values, such as a step's arguments or a manifest."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_names, secret_search, secret_values
from kfp_trainjob.contract.secrets.secret_search import Form

# More than a manifest or an argument may have.
_MAX_DEPTH = 3 * params.MAX_DEPTH
# Under these, `secret` names a Kubernetes Secret.
_WITH_A_REFERENCE = {"initializers", "s3", "api"}

_Path = tuple[Any, ...]


def find(values: Mapping[str, object], variables: Mapping[str, str]) -> Iterator[tuple[_Path, str]]:
    """Yield the place and the kind of each secret. `variables` are the secret ones."""
    return _Search(variables).through(values, (), "")


def redacted(values: Mapping[str, object]) -> dict[str, Any]:
    """Return a copy with a placeholder for each value that holds a secret."""
    cleaned = copy.deepcopy(dict(values))
    for path, _ in find(values, secret_values.of_environment()):
        holder: Any = cleaned
        for key in path[:-1]:
            holder = holder[key] if isinstance(holder, dict | list) else None
        if path and isinstance(holder, dict | list):
            holder[path[-1]] = "<secret>"
    return cleaned


class _Search:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def through(self, value: object, path: _Path, name: str) -> Iterator[tuple[_Path, str]]:
        """Yield the place and the kind of each secret. `name` is what the value stands under."""
        if len(path) > _MAX_DEPTH:
            raise UsageError(
                f"{path[0]} is nested more than {params.MAX_DEPTH} levels deep.", fix="Flatten it."
            )
        if isinstance(value, Mapping):
            yield from self._table(value, path)
        elif isinstance(value, list | tuple):
            yield from self._list(value, path, name)
        elif isinstance(value, str | int | os.PathLike):
            text = os.fsdecode(value) if isinstance(value, os.PathLike) else value
            if what := self._text(text, path, name):
                yield path, what

    def _table(self, table: Mapping[object, object], path: _Path) -> Iterator[tuple[_Path, str]]:
        for key, item in table.items():
            if isinstance(key, str) and (what := self._text(key, (), "")):
                yield path, what
            name = key if isinstance(key, str) else ""
            if name == "value" and isinstance(variable := table.get("name"), str):
                name = variable  # This is an entry of a container's `env`.
            elif name.lower() == "authorization" and isinstance(item, str):
                name, item = "auth_token", item.rpartition(" ")[2]
            is_reference = name == "secret" and not _WITH_A_REFERENCE.isdisjoint(path[:3])
            if is_reference or path[-1:] == ("secret_env",):
                name = ""
            yield from self.through(item, (*path, key), name)

    def _list(self, items: Sequence[object], path: _Path, name: str) -> Iterator[tuple[_Path, str]]:
        flag = ""
        for index, item in enumerate(items):
            text = item if isinstance(item, str) else ""
            is_flag = text.startswith("-") and not secret_values.looks_random(text)
            if flag and secret_names.is_switch(flag) and not secret_values.looks_random(text):
                flag = ""
            yield from self.through(item, (*path, index), name if is_flag else flag or name)
            flag = text if is_flag and "=" not in text and " " not in text else ""

    def _text(self, value: str | int, path: _Path, name: str) -> str:
        if isinstance(value, int):
            is_secret = 0 <= value < 10**100 and secret_values.is_secret(name, str(value))
            return f"a value for {name}" if is_secret else ""
        if "\n" in value and path[-2:-1] == ("data",):  # A file of a ConfigMap.
            content = value.encode(errors="replace")
            found = secret_search.in_file(str(path[-1]), content, self._variables)
        else:
            found = secret_search.in_text(value, Form.ARGUMENT, self._variables)
        if found:
            return found.what
        if path[-2:-1] == ("secret_env",) and len(value) >= 32 and value.isalnum():
            is_key = secret_values.looks_random(value)
            return "a key in place of a Secret's name" if is_key else ""
        return f"a value for {name}" if secret_values.is_secret(name, value) else ""

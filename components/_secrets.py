"""The one check that keeps secrets out of the YAML and the records, which many can read."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kfp_trainjob.contract import params, secret_names, secret_search, secret_values
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secret_search import Form

_SECRET_ENV = (
    'secret_env={"NAME": "secret-name/key"}, in train or the site file. A pod then gets the '
    "variable from that Kubernetes Secret, and a local run from your environment."
)
# More than a manifest or an argument may have.
_MAX_DEPTH = 3 * params.MAX_DEPTH
# Under these, `secret` names a Kubernetes Secret.
_WITH_A_REFERENCE = {"initializers", "s3", "api"}

_Path = tuple[Any, ...]


def check(values: Mapping[str, Any], within: str = "") -> None:
    """Refuse a secret among named values. Call this first, since other errors quote a value.

    `within` is a phrase such as "the parameter ", which goes before a value's name.
    """
    search = _Search(secret_values.of_environment(declared(values)))
    for path, what in search.through(values, (), ""):
        name = "".join(f"[{key!r}]" if i else str(key) for i, key in enumerate(path)) or "a name"
        raise UsageError(
            f"{within[:1].upper()}{within[1:]}{name} holds {what}, which would be stored in "
            "plain text.",
            fix=f"Take it out, and pass it with {_SECRET_ENV}",
        )


def check_files(
    files: Mapping[str, bytes], named: Collection[str] = (), *, way_out: str = ""
) -> None:
    """Refuse, and never leave out: the same files must give the same pipeline on every computer.

    `named` are the variables of `secret_env`, and `way_out` says how a file can stay behind.
    """
    variables = secret_values.of_environment(named)
    for name, content in sorted(files.items()):
        if found := secret_search.in_text(name, Form.DATA, variables):
            raise UsageError(f"The name of a file in code= holds {found.what}.", fix="Rename it.")
        if found := secret_search.in_file(name, content, variables):
            is_certain = found.what.startswith("the value of $")
            comment = f' If it is no secret, end the line with "# {secret_search.ALLOWED}".'
            raise UsageError(
                f"{name}, line {found.line}, holds {found.what}, which would be readable in the "
                "YAML and the checkpoint.",
                fix=f"{f'{way_out}, or take' if way_out else 'Take'} the value out and pass it "
                f"with {_SECRET_ENV}{'' if is_certain else comment}",
            )


def declared(values: Mapping[str, Any]) -> list[str]:
    """Return the variables that the `secret_env` among these values names."""
    given = values.get("secret_env")
    return list(given) if isinstance(given, Mapping) else []


class _Search:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def through(self, value: Any, path: _Path, name: str) -> Iterator[tuple[_Path, str]]:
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

    def _table(self, table: Mapping[Any, Any], path: _Path) -> Iterator[tuple[_Path, str]]:
        for key, item in table.items():
            if isinstance(key, str) and (what := self._text(key, (), "")):
                yield path, what
            name = key if isinstance(key, str) else ""
            if name == "value" and isinstance(table.get("name"), str):  # A container's variable.
                name = table["name"]
            elif name.lower() == "authorization" and isinstance(item, str):
                name, item = "auth_token", item.rpartition(" ")[2]
            is_reference = name == "secret" and not _WITH_A_REFERENCE.isdisjoint(path[:3])
            if is_reference or path[-1:] == ("secret_env",):
                name = ""
            yield from self.through(item, (*path, key), name)

    def _list(self, items: Any, path: _Path, name: str) -> Iterator[tuple[_Path, str]]:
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
            return "a key in place of a Secret's name" * secret_values.looks_random(value)
        return f"a value for {name}" if secret_values.is_secret(name, value) else ""

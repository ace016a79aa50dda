"""References to other variables in the values of `env`, such as `/opt/tools:$PATH`.

Only the process that starts the user's program knows their values, so they reach it unexpanded.
"""

import json
import os
import re
from collections.abc import Mapping

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError

_REFERENCE = re.compile(r"\$(\$?)(?:\{(\w+)\}|\((\w+)\)|(\w+))", re.ASCII)
_OF_THE_LOADER = ("ORIGIN", "LIB", "PLATFORM")  # ld.so expands these itself.


def _target(name: str, match: re.Match[str]) -> str:
    """Return the variable that a match refers to, or nothing where it is plain text."""
    target, value = match[2] or match[3] or match[4], match.string
    if target == name:
        return target
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", target) or target in _OF_THE_LOADER:
        return ""
    before, after = value[: match.start()], value[match.end() : match.end() + 1]
    is_a_part = before[-1:] in "/:=," and after in "/:,"
    starts_a_path = after == "/" and re.search(r"(\s|-[IL])$", before)
    is_in_a_word = match[2] and not re.search(r"\s", value)
    return target if is_a_part or starts_a_path or is_in_a_word else ""


def _first(name: str, value: str) -> str:
    found = (each[0] for each in _REFERENCE.finditer(value) if _target(name, each) and not each[1])
    return next(found, "")


def expand(given: Mapping[str, str], around: Mapping[str, str]) -> dict[str, str]:
    """Return the values with their references filled in, from each other and from `around`."""

    def value_of(name: str, pending: tuple[str, ...]) -> str:
        def fill(match: re.Match[str]) -> str:
            if not (target := _target(name, match)):
                return match[0]
            if match[1]:
                return match[0][1:]
            if target == env.OUTPUT_DIR:
                return env.OUTPUT_DIR_TOKEN
            if target in given and target not in pending:
                return value_of(target, (*pending, target))
            if target != name and target not in around:
                raise UsageError(
                    f"The value of {name} in env refers to {match[0]}, which is not set here.",
                    fix=f"Set that too or write its value. For the plain text, write ${match[0]}.",
                )
            return around.get(target) or "\0" * (target == name)

        # An empty entry in a search path would stand for the working folder.
        return re.sub(r":\0|\0:?", "", _REFERENCE.sub(fill, given[name]))

    return {name: value_of(name, (name,)) for name in given}


def has_any(name: str, value: str) -> bool:
    return bool(_first(name, value))


def split(given: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables whose values are final, and those that hold a reference."""
    later = {name: value for name, value in given.items() if has_any(name, value)}
    return expand({name: given[name] for name in given if name not in later}, {}), later


def refuse(given: Mapping[str, str], where: str) -> None:
    for name, value in given.items():
        if found := _first(name, value):
            raise UsageError(
                f"The value of {name} in env refers to {found}, which nothing expands in {where}.",
                fix=f"Write the value in full. For the plain text, write ${found}.",
            )


def apply() -> None:
    """Set the variables that have reached this process unexpanded."""
    if later := os.environ.get(env.TO_EXPAND):
        # Emptied and not removed, so that mpirun overrides it in the workers' pods.
        os.environ.update(expand(json.loads(later), os.environ), **{env.TO_EXPAND: "{}"})

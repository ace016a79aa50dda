"""The decorator of the functions that users call inside a pipeline."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kfp_trainjob.components.config import fields
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.params import Object
from kfp_trainjob.contract.secrets import secret_guard

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The rule of each parameter of each decorated function, for the docs.
PARAMETERS: dict[str, dict[str, fields.Rule]] = {}


class UnknownArgument(UsageError, TypeError):
    """A step function was called with a keyword that it does not take."""


def step_function(
    *declared_by: type, add: Callable[[Object], Any] | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Refuse unknown keywords and secrets, and add the arguments' descriptions to the docstring.

    Args:
        declared_by: The dataclasses that declare the function's parameters.
        add: Takes all the arguments as a dict, and runs in place of the function. The function is
            then only a signature, for editors and type checkers.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature, name = inspect.signature(function), function.__name__
        rules = {key: rule for each in declared_by for key, rule in fields.all_rules(each).items()}
        PARAMETERS[name] = {key: rules[key] for key in signature.parameters}

        @functools.wraps(function)
        def call(*args: _P.args, **given: _P.kwargs) -> _R:
            secret_guard.check(given)
            if unknown := given.keys() - signature.parameters.keys():
                raise UnknownArgument(
                    f"{name}() has no argument {min(unknown)!r}.",
                    fix=choices(min(unknown), signature.parameters),
                )
            if add is None:
                return function(*args, **given)
            function(*args, **given)  # Python's own errors for a missing or positional argument.
            defaults = {key: each.default for key, each in signature.parameters.items()}
            result: _R = add(defaults | given)
            return result

        call.__doc__ = _with_arguments(inspect.getdoc(function) or "", PARAMETERS[name])
        return call

    return decorate


def _with_arguments(docstring: str, rules: dict[str, fields.Rule]) -> str:
    entries = (
        textwrap.fill(
            f"{name}: {rule.description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, rule in rules.items()
    )
    summary, heading, returns = docstring.partition("\n\nReturns:")
    return f"{summary}\n\nArgs:\n" + "\n".join(entries) + heading + returns

"""Decides the conditions that KFP's compiler writes for `dsl.If`, `dsl.Elif` and `dsl.Else`.

They use a small part of CEL: comparisons, each of which may be negated, joined by `&&`.
"""

import contextlib
import json
import operator
import re
from collections.abc import Callable

from kfp_trainjob.client.local.placeholders import as_text
from kfp_trainjob.components._dsl.task_graph import Values
from kfp_trainjob.contract.errors import UsageError

_INPUT = r"inputs\.parameter_values\['([^']+)'\]"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_VALUE = rf"(?:{_INPUT}|{_NUMBER}|true|false)"
_CAST = rf"(?:double\(int\({_VALUE}\)\)|(?:int|double)\({_VALUE}\)|{_VALUE})"
_OPERAND = rf"""{_CAST}|'{_CAST}'|'.*?'|"(?:[^"\\]|\\.)*\""""
_COMPARISON = re.compile(
    rf"(?P<negated>!\()?(?P<left>{_OPERAND}) (?P<operator>[=!]=|[<>]=?) (?P<right>{_OPERAND})"
    r"(?(negated)\))(?: && (?=.)|\Z)",
    re.DOTALL,
)
_OPERATORS: dict[str, Callable[..., object]] = {"==": operator.eq, "!=": operator.ne}
_OPERATORS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def parse(condition: str) -> list[re.Match[str]]:
    comparisons: list[re.Match[str]] = []
    while (start := comparisons[-1].end() if comparisons else 0) < len(condition):
        if not (comparison := _COMPARISON.match(condition, start)):
            raise UsageError(
                f"A local run cannot evaluate the condition {condition}.",
                fix="Write it with dsl.If, or run the pipeline on a KFP server.",
            )
        comparisons.append(comparison)
    return comparisons


def inputs_of(condition: str) -> list[str]:
    return re.findall(_INPUT, condition)


def holds(condition: str, inputs: Values) -> bool:
    try:
        return all(_compare(each, inputs) != bool(each["negated"]) for each in parse(condition))
    except (TypeError, ValueError, OverflowError) as error:
        values = {name: inputs.get(name) for name in inputs_of(condition)}
        raise UsageError(
            f"The condition {condition} cannot be decided for {values}.",
            fix="Compare values that are set, and of one type.",
        ) from error


def _compare(comparison: re.Match[str], inputs: Values) -> bool:
    left, right = (_operand(comparison[side], inputs) for side in ("left", "right"))
    if comparison["operator"] in ("==", "!=") and isinstance(left, str) != isinstance(right, str):
        # The compiler takes the items of an untyped list for strings, and quotes the other side.
        with contextlib.suppress(ValueError):
            left, right = (json.loads(as_text(side).lower()) for side in (left, right))
    return bool(_OPERATORS[comparison["operator"]](left, right))


def _operand(text: str, inputs: Values) -> object:
    if text.startswith("'"):
        is_input = re.fullmatch(_CAST, text[1:-1]) and inputs_of(text)
        return as_text(_operand(text[1:-1], inputs)) if is_input else text[1:-1]
    if cast := re.fullmatch(r"(int|double)\((.*)\)", text):
        number = float(as_text(_operand(cast[2], inputs)))
        return int(number) if cast[1] == "int" else number
    if not (reference := re.fullmatch(_INPUT, text)):
        return json.loads(text)
    if (value := inputs.get(reference[1])) is None:
        raise ValueError(f"{reference[1]} is not set")
    return value

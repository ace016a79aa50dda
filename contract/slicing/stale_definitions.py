"""Refuses a notebook's definition that a job would build with other values than the kernel did.

Defaults, base classes, decorators and class attributes are evaluated once, when their cell runs.
A job evaluates them again, with what each name holds now.
"""

import ast
import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.slicing.names import bound

_UNKNOWN = object()


def check(
    definition: object, node: ast.stmt, names: Mapping[str, object], history: Sequence[ast.stmt]
) -> None:
    """`history` has the top-level statements of the cells that have run, the oldest first."""
    own = ast.dump(node)
    position = max(
        (i for i, each in enumerate(history) if ast.dump(each) == own), default=len(history)
    )
    earlier, later = history[:position], history[position:]
    for expression, held, attributes in _evaluated_once(definition, node):
        used = _names_in(expression) & names.keys() - attributes.keys()
        has_call = any(isinstance(each, ast.Call) for each in ast.walk(expression))
        if has_call or held is _UNKNOWN:
            is_stale = any(_is_rebound(name, earlier, later) for name in _reached(used, names))
        else:
            is_stale = bool(used) and not _holds(expression, {**names, **attributes}, held)
        if is_stale:
            name = min(bound(node))
            raise UsageError(
                f"The notebook's {name} was defined with {ast.unparse(expression)}, which has "
                "changed since. The job would use the new value, and the kernel has the old one.",
                fix=f"Run the cell that defines {name} again.",
            )


def _evaluated_once(
    definition: object, node: ast.AST
) -> Iterator[tuple[ast.expr, object, Mapping[str, object]]]:
    """Yield each expression, the value that it gave, and the class attributes that it could see."""
    yield from ((each, _UNKNOWN, {}) for each in getattr(node, "decorator_list", []))
    if isinstance(node, ast.Assign):  # A lambda.
        node = node.value
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        function = getattr(definition, "__func__", definition)
        function = inspect.unwrap(function) if callable(function) else None
        held = getattr(function, "__defaults__", None) or [_UNKNOWN] * len(node.args.defaults)
        yield from ((*pair, {}) for pair in zip(node.args.defaults, held, strict=False))
        keywords = getattr(function, "__kwdefaults__", None) or {}
        for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
            yield from [(default, keywords.get(argument.arg, _UNKNOWN), {})] if default else []
    elif isinstance(node, ast.ClassDef) and isinstance(definition, type):
        bases = {base.__name__: base for base in definition.__bases__}
        yield from ((base, bases.get(ast.unparse(base), _UNKNOWN), {}) for base in node.bases)
        members = getattr(definition, "_field_defaults", vars(definition))  # Of a NamedTuple.
        seen: dict[str, object] = {}
        for statement in node.body:
            own = {name: members.get(name, _UNKNOWN) for name in bound(statement)}
            value = next(iter(own.values())) if len(own) == 1 else _UNKNOWN
            if not isinstance(statement, ast.Assign | ast.AnnAssign):
                yield from ((*each[:2], seen) for each in _evaluated_once(value, statement))
            elif statement.value:
                is_member = isinstance(value, enum.Enum) and type(value) is definition
                yield statement.value, getattr(value, "value", value) if is_member else value, seen
            seen |= own


def _holds(expression: ast.expr, names: dict[str, object], held: object) -> bool:
    """Say whether an expression without calls still gives the value that a definition holds."""
    try:
        now = eval(ast.unparse(expression), names)
    except Exception:  # The job would fail on it too.
        return False
    return bool(now == held) if callable(held) else repr(now) == repr(held)


def _names_in(expression: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(expression) if isinstance(each, ast.Name)}


def _reached(used: set[str], names: Mapping[str, object]) -> set[str]:
    """Add the globals that the notebook's functions among `used` read."""
    pending, found = list(used), set(used)
    while pending:
        function = names[pending.pop()]
        if inspect.isfunction(function) and function.__module__ == names.get("__name__"):
            new = set(function.__code__.co_names) & names.keys() - found
            pending += new
            found |= new
    return found


def _is_rebound(name: str, earlier: Sequence[ast.stmt], later: Sequence[ast.stmt]) -> bool:
    """Say whether a later cell has bound a name in another way. A cell may be run again."""
    before, after = ([s for s in part if name in bound(s)][-1:] for part in (earlier, later))
    if not before or not after or isinstance(after[0], ast.Import | ast.ImportFrom):
        return False
    return ast.dump(before[0]) != ast.dump(after[0])

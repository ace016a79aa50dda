"""Writes a module with a notebook's functions and classes, and all that they use from other cells.

A notebook has no file to cut, and its cells run in any order. So the module is written from what
each name holds now, and a cell that was run again wins.
"""

import ast
import enum
import inspect
import linecache
import numbers
import pathlib
import sys
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeGuard

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.slicing import stale_definitions
from kfp_trainjob.contract.slicing.names import bound, globals_read, same_scope

Definition = Callable[..., object]

_LITERALS = (str, bytes, int, float, complex, tuple, list, set, dict, types.NoneType)
_FROM_IPYTHON = ("open", "exit", "quit")  # It puts its own versions of these builtins in a cell.
_PROBES = {"is_available", "device_count", "is_bf16_supported", "cpu_count"}


def namespace_of(definition: Definition) -> Mapping[str, object]:
    """Return the globals among which a function or a class was defined."""
    inner = inspect.unwrap(definition)
    functions = _methods(inner) if inspect.isclass(inner) else [inner]
    return next((f.__globals__ for f in functions), None) or vars(sys.modules[inner.__module__])


def source_of(definition: Definition) -> ast.stmt:
    """Return the statement of a function or a class that captures no variable."""
    code = getattr(inspect.unwrap(definition), "__code__", None)
    if captured := [n for n in getattr(code, "co_freevars", ()) if n != definition.__name__]:
        raise UsageError(
            f"{definition.__name__} uses {', '.join(captured)} from the function around it.",
            fix="Make each an argument and pass it in params=, or move it to the top of the file.",
        )
    try:
        source = inspect.getsource(definition)
    except (OSError, TypeError) as error:
        raise _no_source(definition) from error
    try:
        return ast.parse(textwrap.dedent(source)).body[0]
    except IndentationError:  # A string in it starts in the first column.
        wrapper = ast.parse(f"if True:\n{source}").body[0]
        assert isinstance(wrapper, ast.If)
        return wrapper.body[0]


def module_source(members: Sequence[Definition], namespace: Mapping[str, object]) -> str:
    writer = _Writer(namespace, {member.__name__: member for member in members})
    while writer.pending:
        writer.add(writer.pending.pop(0))
    return "\n".join([*writer.head, *writer.definitions, ""])


class _Writer:
    def __init__(self, namespace: Mapping[str, object], members: Mapping[str, Definition]) -> None:
        self._values = {**namespace, **members}
        self._module = next(iter(members.values())).__module__
        self._done: set[str] = set()
        self._unwritten: set[str] = set()  # The definitions that wait for what they need first.
        self.pending = list(members)
        self.definitions: list[str] = []
        # IPython keeps the cells that have run in `_ih`.
        cells = namespace.get("_ih")
        trees = [_parse(cell) for cell in cells] if isinstance(cells, list) else []
        self._statements = [statement for tree in trees for statement in tree.body]
        self._history = [node for tree in trees for node in same_scope(tree)][::-1]  # Newest first.
        imports = (node for node in self._history if isinstance(node, ast.ImportFrom))
        is_postponed = any(node.module == "__future__" for node in imports)
        self.head = ["from __future__ import annotations"] if is_postponed else []

    def add(self, name: str) -> None:
        """Write what binds a name, after all that must exist for that."""
        if name in self._done or name not in self._values or name.startswith("__"):
            return
        self._done.add(name)
        value = self._values[name]
        module = getattr(value, "__module__", None) or ""
        own = inspect.unwrap(value) if callable(value) and module == self._module else None
        if isinstance(value, types.ModuleType):
            self.head.append(f"import {value.__name__} as {name}")
        elif inspect.isfunction(own) or inspect.isclass(own):
            self._define(name, own)
        elif name in _FROM_IPYTHON and not _is_literal(value):
            return
        elif probe := self._hardware_probe(name):
            for used in sorted(globals_read(probe)[0]):
                self.add(used)
            self.definitions.append(ast.unparse(probe))
        elif _is_literal(value):
            self.head.append(f"{name} = {value!r}")
        elif (expression := self._expression(value, name)) != name:
            self.definitions.append(f"{name} = {expression}")

    def _hardware_probe(self, name: str) -> ast.stmt | None:
        """Return `device = "cuda" if torch.cuda.is_available() ...`, which the job must answer."""
        last = next((each for each in self._statements[::-1] if name in bound(each)), None)
        if not isinstance(last, ast.Assign) or bound(last) != {name}:
            return None
        calls = {each.attr for each in ast.walk(last) if isinstance(each, ast.Attribute)}
        return last if calls & _PROBES and name not in globals_read(last)[0] else None

    def _expression(self, value: object, path: str) -> str:
        """Return source that gives the value. `path` names it, such as `layers['act']`."""
        kind = f"{type(value).__module__}.{type(value).__name__}"
        if _is_literal(value) or type(value) is range:
            return repr(value)
        if type(value) is float:
            return f"float('{value}')"
        if isinstance(value, pathlib.Path):
            return f"__import__('pathlib').Path({str(value)!r})"
        if kind in ("torch.dtype", "torch.device"):
            member = str(value).removeprefix("torch.") if kind == "torch.dtype" else repr(value)
            return f"__import__('torch').{member}"
        if type(value).__module__ == "numpy" and isinstance(value, numbers.Real):
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            return f"__import__('numpy').{type(value).__name__}({self._expression(number, path)})"
        if type(value) is dict:
            pairs = [
                f"{self._expression(key, path)}: {self._expression(item, f'{path}[{key!r}]')}"
                for key, item in value.items()
            ]
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
            items = [self._expression(item, f"{path}[{i}]") for i, item in enumerate(value)]
            return f"{type(value).__name__}([{', '.join(items)}])"
        own_name = getattr(value, "__name__", "")
        is_own = getattr(value, "__module__", None) == self._module
        if is_own and self._values.get(own_name) is value:
            self.add(own_name)
            return own_name
        return self._import(path, value)

    def _define(self, name: str, definition: Definition) -> None:
        own_name = definition.__name__
        if own_name not in (name, "<lambda>"):
            if self._values.get(own_name) is not self._values[name]:
                raise UsageError(
                    f"The notebook's {name} is a definition of {own_name} that is not the current "
                    "one, or that was made inside a function.",
                    fix=f"Define {name} with def or class at the top level of a cell.",
                )
            self.add(own_name)
            self.definitions.append(f"{name} = {own_name}")
            return
        node = self._class(definition) if isinstance(definition, type) else source_of(definition)
        if name not in bound(node):
            raise _no_source(definition)
        stale_definitions.check(definition, node, self._values, self._statements)
        now, later = globals_read(node)
        now -= _own_attributes(node) if isinstance(definition, type) else set()
        if now & self._unwritten:  # As a subclass is, if its base's decorator mentions it.
            self._done.remove(name)
            self.pending.append(name)
            return
        self._unwritten.add(name)
        for used in sorted(now):
            self.add(used)
        self._unwritten.remove(name)
        self.head += [line for line in self._submodules(node) if line not in self.head]
        self.definitions.append(f"\n{ast.unparse(node)}\n")
        if isinstance(definition, type):
            changed = _changed_attributes(definition, node).items()
            self.definitions += [f"{name}.{key} = {value!r}" for key, value in changed]
        for used in sorted(later):  # Now, since the next statement may call this definition.
            self.add(used)

    def _class(self, kind: type) -> ast.ClassDef:
        """`inspect` finds no source for a class in a cell, but its methods know their cell."""
        methods = list(_methods(kind))
        if not methods:
            found = [node for node in self._history if _is_class(node, kind)]
            if not found:
                raise _no_source(kind)
            # A later cell may have failed before its class was made.
            likeliest = min(found, key=lambda node: _disagreement(kind, node))
            _check_self_contained(kind, likeliest)
            return likeliest
        code = methods[0].__code__
        line = code.co_firstlineno
        for node in ast.walk(_parse("".join(linecache.getlines(code.co_filename)))):
            if _is_class(node, kind) and node.lineno <= line <= (node.end_lineno or 0):
                _check_self_contained(kind, node)
                return node
        raise _no_source(kind)

    def _import(self, name: str, value: object) -> str:
        """Prefer the notebook's own import, which names the library's public module."""
        places = [
            (node.module or "", name if alias.name == "*" else alias.name)
            for node in self._history
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
            if (alias.asname or alias.name) in (name, "*")
        ]
        places.append((getattr(value, "__module__", ""), getattr(value, "__name__", "")))
        for module, member in places:
            if module != self._module and getattr(sys.modules.get(module), member, None) is value:
                local = name if name.isidentifier() else f"_{module}_{member}".replace(".", "_")
                self.head.append(f"from {module} import {member} as {local}")
                return local
        if name == "get_ipython":
            raise UsageError(
                "A function of the notebook has a line such as %time or !pip, which needs IPython.",
                fix="Remove that line from the function.",
            )
        raise UsageError(
            f"The notebook's {name} is an object of the class {type(value).__name__}, which cannot "
            "be sent to a step.",
            fix="Create it inside the function that uses it.",
        )

    def _submodules(self, node: ast.AST) -> Iterator[str]:
        """After `import sklearn.metrics`, the name `sklearn` alone does not bring `metrics`."""
        for attribute in (each for each in ast.walk(node) if isinstance(each, ast.Attribute)):
            first, _, rest = ast.unparse(attribute).partition(".")
            if isinstance(top := self._values.get(first), types.ModuleType):
                path = f"{top.__name__}.{rest}"
                if getattr(getattr(sys.modules.get(path), "__spec__", None), "name", "") == path:
                    yield f"__import__({path!r})"


def _methods(kind: type) -> Iterator[types.FunctionType]:
    """Yield the functions of the user's that a class holds, without those that a library made."""
    for member in vars(kind).values():
        for holder in ("__func__", "fget", "func"):  # Static methods, properties and the like.
            member = getattr(member, holder, member)
        function = inspect.unwrap(member) if callable(member) else None
        if inspect.isfunction(function) and function.__globals__.get("__name__") == kind.__module__:
            is_generated = function.__code__.co_filename == "<string>"  # As by a dataclass.
            if not is_generated and function.__qualname__.startswith(f"{kind.__qualname__}."):
                yield function


def _check_self_contained(kind: type, node: ast.ClassDef) -> None:
    captured = {name for each in _methods(kind) for name in each.__code__.co_freevars}
    if captured := captured - {"__class__", kind.__name__}:
        raise UsageError(
            f"{kind.__name__} uses {', '.join(sorted(captured))} from the function around it.",
            fix="Define the class at the top level of a cell.",
        )
    for name, member in vars(kind).items():
        is_own = inspect.isfunction(member) and member.__module__ == kind.__module__
        if is_own and not member.__qualname__.startswith(f"{kind.__qualname__}."):
            is_generated = member.__code__.co_filename == "<string>"
            if not is_generated and not _is_wrapped(node, name):
                raise UsageError(
                    f"{kind.__name__}.{name} was set after the class was defined.",
                    fix="Move that method into the class's cell.",
                )


def _assignments(node: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    for statement in getattr(node, "body", []):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            yield from ((name, statement.value) for name in bound(statement))


def _is_wrapped(node: ast.ClassDef, name: str) -> bool:
    """Say whether the class's own statement may give a method a function from elsewhere."""
    functions = (each for each in node.body if isinstance(each, ast.FunctionDef))
    is_decorated = any(each.name == name and each.decorator_list for each in functions)
    return is_decorated or name in dict(_assignments(node))


def _own_attributes(node: ast.stmt) -> set[str]:
    """Return the methods that a class's body reads, as `@size.setter` does."""
    return {each.name for each in getattr(node, "body", []) if isinstance(each, ast.FunctionDef)}


def _changed_attributes(kind: type, node: ast.stmt) -> dict[str, object]:
    """Return the class's constants that hold another value now than in its statement."""
    changed = {}
    for name, expression in _assignments(node):
        value = getattr(kind, "_field_defaults", vars(kind)).get(name)  # That is of a NamedTuple.
        value = value.value if isinstance(value, enum.Enum) else value
        try:
            written = ast.literal_eval(expression)
        except ValueError:
            continue
        if name in vars(kind) and _is_literal(value) and value != written:
            changed[name] = value
    return changed


def _disagreement(kind: type, node: ast.ClassDef) -> int:
    names = {name for statement in node.body for name in bound(statement)}
    held = {*vars(kind), *inspect.get_annotations(kind)}
    public = {name for name in names ^ held if not name.startswith("_")}
    return len(public) + len(_changed_attributes(kind, node))


def _is_class(node: ast.AST, kind: type) -> TypeGuard[ast.ClassDef]:
    return isinstance(node, ast.ClassDef) and node.name == kind.__name__


def _is_literal(value: object) -> bool:
    if not isinstance(value, _LITERALS):
        return False
    try:
        return type(ast.literal_eval(repr(value))) is type(value)
    except (ValueError, SyntaxError):
        return False


def _parse(cell: str) -> ast.Module:
    try:
        return ast.parse(cell)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _no_source(definition: Definition) -> UsageError:
    return UsageError(
        f"The source of {definition.__name__} cannot be found.",
        fix="Define it in a .py file, in a notebook's cell that does not start with %%, or inside "
        "the function that uses it.",
    )

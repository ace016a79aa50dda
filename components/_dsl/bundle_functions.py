"""Collects the source behind the user's functions and classes."""

import ast
import builtins
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.components._dsl import bundle_files, kfp_internals
from kfp_trainjob.components._dsl.bundle_files import Files
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.slicing.cutting import Cut, imports_kfp
from kfp_trainjob.contract.slicing.names import globals_read
from kfp_trainjob.contract.slicing.program import Program

Definition = Callable[..., Any]


def collect(arguments: dict[str, Any], names: Sequence[str]) -> Files:
    """Replaces each function or class among the named arguments with its `module:name`."""
    given = [
        name
        for name in names
        if not isinstance(arguments.get(name), str | kfp_internals.PipelineChannel | None)
    ]
    files, targets = _gather([arguments[name] for name in given])
    arguments.update(zip(given, targets, strict=True))
    return files


def _gather(definitions: Sequence[Definition]) -> tuple[Files, list[str]]:
    """The files behind some functions and classes, and the `module:name` of each."""
    by_module: dict[str, list[Definition]] = {}
    for definition in definitions:
        if not (inspect.isfunction(definition) or inspect.isclass(definition)):
            hint = " Remove its @dsl.component." if hasattr(definition, "python_func") else ""
            raise UsageError(
                f"A {type(definition).__name__} cannot travel to a step.",
                fix=f"Pass a plain function or a class.{hint}",
            )
        if not definition.__name__.isidentifier():
            raise UsageError("A lambda cannot travel to a step.", fix="Define it with def.")
        by_module.setdefault(definition.__module__, []).append(definition)
    files: Files = {}
    names: dict[Definition, str] = {}
    for members in by_module.values():
        module, found = _from_module(members)
        # A module that was cut for one definition may be needed whole by another.
        files |= {name: max(data, files.get(name, b""), key=len) for name, data in found.items()}
        names |= {member: f"{module}:{member.__name__}" for member in members}
    return files, [names[definition] for definition in definitions]


def _from_module(members: Sequence[Definition]) -> tuple[str, Files]:
    first = inspect.unwrap(members[0])
    namespace = getattr(first, "__globals__", None) or vars(sys.modules[first.__module__])
    file = Path(namespace.get("__file__") or "")
    if not file.is_file():
        return "notebook", {"notebook.py": _from_notebook(members, namespace).encode()}
    file = file.resolve()
    if {"site-packages", "dist-packages"} & set(file.parts):
        return first.__module__, {}  # Installed, so it belongs in image= or packages=.

    root = file.parent
    for _ in filter(None, (namespace.get("__package__") or "").split(".")):
        root = root.parent if (root / "__init__.py").exists() else root
    name = file.relative_to(root)
    source = bundle_files.read(file)
    nested = [member for member in members if "<locals>" in member.__qualname__]
    parsed = Program(functools.partial(bundle_files.read_module, root)).file(name.as_posix())
    if parsed and (nested or imports_kfp(parsed)):
        top = [member.__name__ for member in members if member not in nested]
        cut = Cut(parsed, is_script=False)
        source = cut.source(top, [_nested_source(member) for member in nested]).encode()
    module = ".".join(name.with_suffix("").parts).removesuffix(".__init__")
    packages = {
        f"{parent}/__init__.py": bundle_files.read(root / parent / "__init__.py")
        for parent in name.parents[:-1]
    }
    return module, bundle_files.with_imports(root, packages | {name.as_posix(): source})


def _nested_source(definition: Definition) -> ast.stmt:
    code = getattr(inspect.unwrap(definition), "__code__", None)
    if captured := [
        name for name in getattr(code, "co_freevars", ()) if name != definition.__name__
    ]:
        raise UsageError(
            f"{definition.__name__} uses {', '.join(captured)} from the function around it.",
            fix="Make each an argument and pass it in params=, or move it to the top of the file.",
        )
    try:
        source = inspect.getsource(definition)
    except (OSError, TypeError) as error:
        raise UsageError(
            f"The source of {definition.__name__} cannot be found.",
            fix="Define it in a .py file, or inside the function that uses it.",
        ) from error
    try:
        return ast.parse(textwrap.dedent(source)).body[0]
    except IndentationError:  # A string in it starts in the first column.
        wrapper = ast.parse(f"if True:\n{source}").body[0]
        assert isinstance(wrapper, ast.If)
        return wrapper.body[0]


def _from_notebook(members: Sequence[Definition], namespace: dict[str, Any]) -> str:
    """A notebook has no file to cut, so what a function needs is written out from its values."""
    head: list[str] = []
    pending, done = list(members), {member.__name__ for member in members}
    definitions: list[str] = []
    while pending:
        node = _nested_source(pending.pop())
        definitions.insert(0, f"{ast.unparse(node)}\n")
        now, later = globals_read(node)
        for name in sorted((now | later) & namespace.keys() - done - set(dir(builtins))):
            value = namespace[name]
            done.add(name)
            if isinstance(value, types.ModuleType):
                head.append(f"import {value.__name__} as {name}")
            elif inspect.isfunction(value) or inspect.isclass(value):
                if value.__module__ == members[0].__module__:
                    pending.append(value)
                else:
                    head.append(f"from {value.__module__} import {value.__name__} as {name}")
            else:
                head.append(f"{name} = {_literal(name, value)}")
    return "\n".join([*head, *definitions])


def _literal(name: str, value: Any) -> str:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise UsageError(
            f"The notebook's {name} is a {type(value).__name__}, which cannot travel to a step.",
            fix="Create it inside the function.",
        ) from error
    return repr(value)

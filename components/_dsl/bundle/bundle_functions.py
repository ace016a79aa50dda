"""Collects the source behind the user's functions and classes."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.components._dsl import kfp_internals
from kfp_trainjob.components._dsl.bundle import bundle_files
from kfp_trainjob.components._dsl.bundle.bundle_files import Files
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.slicing import notebook
from kfp_trainjob.contract.slicing.cutting import Cut, imports_kfp
from kfp_trainjob.contract.slicing.notebook import Definition
from kfp_trainjob.contract.slicing.program import Program


def collect(arguments: dict[str, Any], names: Sequence[str]) -> Files:
    """Replace each function or class among the named arguments with its `module:name`."""
    needs_no_code = str | kfp_internals.PipelineChannel | None
    given = [name for name in names if not isinstance(arguments.get(name), needs_no_code)]
    files, targets = _gather([arguments[name] for name in given])
    arguments.update(zip(given, targets, strict=True))
    return files


def _gather(definitions: Sequence[Definition]) -> tuple[Files, list[str]]:
    """Return the files behind some functions and classes, and the `module:name` of each."""
    by_module: dict[str, list[Definition]] = {}
    for definition in definitions:
        if not (inspect.isfunction(definition) or inspect.isclass(definition)):
            hint = " Remove its @dsl.component." if hasattr(definition, "python_func") else ""
            raise UsageError(
                f"A {type(definition).__name__} cannot be sent to a step.",
                fix=f"Pass a plain function or a class.{hint}",
            )
        if not definition.__name__.isidentifier():
            raise UsageError("A lambda cannot be sent to a step.", fix="Define it with def.")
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
    namespace = notebook.namespace_of(members[0])
    file = Path(str(namespace.get("__file__") or ""))
    if not file.is_file():
        source = notebook.module_source(members, namespace).encode()
        return "notebook", bundle_files.with_imports(Path.cwd(), {"notebook.py": source})
    file = file.resolve()
    if {"site-packages", "dist-packages"} & set(file.parts):  # It belongs in image= or packages=.
        return inspect.unwrap(members[0]).__module__, {}

    root = file.parent
    for _ in filter(None, str(namespace.get("__package__") or "").split(".")):
        root = root.parent if (root / "__init__.py").exists() else root
    name = file.relative_to(root)
    source = bundle_files.read(file)
    nested = [member for member in members if "<locals>" in member.__qualname__]
    parsed = Program(functools.partial(bundle_files.read_module, root)).file(name.as_posix())
    if parsed and (nested or imports_kfp(parsed)):
        top = [member.__name__ for member in members if member not in nested]
        cut = Cut(parsed, is_script=False)
        source = cut.source(top, [notebook.source_of(member) for member in nested]).encode()
    module = ".".join(name.with_suffix("").parts).removesuffix(".__init__")
    packages = {
        f"{parent}/__init__.py": bundle_files.read(root / parent / "__init__.py")
        for parent in name.parents[:-1]
    }
    return module, bundle_files.with_imports(root, packages | {name.as_posix(): source})

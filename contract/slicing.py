"""Cuts a module down to what some of its names need.

A pipeline file imports kfp, which a job lacks, and a script without a `__main__` guard would
train again when imported for its model class. Neither can be imported whole.
"""

import ast
import symtable
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Slice:
    source: str  # Every kept line has its old number, so tracebacks match the user's file.
    unbound: set[str]  # Globals that it reads and never sets: builtins, or a notebook's.


def cut(source: str, names: Iterable[str], nested: Sequence[ast.stmt] = ()) -> Slice:
    """Keeps the top-level statements behind `names`, and behind the `nested` definitions."""
    statements = [node for node in ast.parse(source).body if not _is_main_guard(node)]
    imported = {name for node in statements if _is_import(node) for name in _bound(node)}
    provides = {node: _bound(node) | _changed(node, imported) for node in statements}
    kept = [node for node in statements if _is_always_needed(node)]
    wanted = set(names)
    for node in nested:
        wanted |= _globals_read(node) - _bound(node)
    while found := [node for node in statements if node not in kept and provides[node] & wanted]:
        kept += found
        wanted.update(name for node in found for name in _globals_read(node))

    lines = source.split("\n")
    result = [""] * len(lines)
    for node in kept:
        first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", []))])
        result[first - 1 : node.end_lineno] = lines[first - 1 : node.end_lineno]
    result += map(ast.unparse, nested)
    bound = {name for node in kept for name in _bound(node)}
    return Slice("\n".join(result).rstrip() + "\n", wanted - bound)


def has_main_guard(source: str) -> bool:
    return any(_is_main_guard(node) for node in ast.parse(source).body)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
    )


def _is_import(node: ast.stmt) -> bool:
    return any(isinstance(child, ast.Import | ast.ImportFrom) for child in _same_scope(node))


def _is_always_needed(node: ast.stmt) -> bool:
    if not isinstance(node, ast.ImportFrom):
        return False
    module = node.module or ""
    return module == "__future__" or (node.names[0].name == "*" and not module.startswith("kfp"))


def _same_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
    if not isinstance(node, scopes):
        for child in ast.iter_child_nodes(node):
            yield from _same_scope(child)


def _bound(statement: ast.stmt) -> set[str]:
    names = set()
    for node in _same_scope(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _changed(statement: ast.stmt, imported: set[str]) -> set[str]:
    """Names that are changed in place: `CONFIG["lr"] = 1`, `LAYERS.append(64)`."""
    names = set()
    for node in _same_scope(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(_root(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            # A call into a library, such as `torch.save(...)`, is the script's own work.
            callee = node.value.func
            if isinstance(callee, ast.Attribute) and _root(callee) not in imported:
                names.add(_root(callee))
    return names


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _globals_read(statement: ast.stmt) -> set[str]:
    names = set()
    tables = [symtable.symtable(ast.unparse(statement), "<slice>", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return names

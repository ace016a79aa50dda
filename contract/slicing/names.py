"""The names that a piece of Python binds and reads, and which of them share an object."""

import ast
import collections
import enum
import symtable
from collections.abc import Callable, Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Library calls whose result is their argument or a view of it.
_VIEWS = {"view", "reshape", "ravel", "flatten", "squeeze", "unsqueeze", "transpose", "permute"}
_VIEWS |= {"numpy", "from_numpy", "asarray", "as_tensor", "detach", "narrow", "chunk", "split"}
_VIEWS |= {"get", "setdefault", "values", "items", "getattr", "vars", "next", "parameters"}
_COLLECTIONS = {"enumerate", "zip", "reversed", "iter", "list", "tuple", "dict", "sorted", "copy"}
_COLLECTIONS |= {"partial", "Subset", "TensorDataset", "SimpleNamespace", "Namespace"}
_STORING = ("append", "extend", "insert", "add", "update", "setdefault")


def same_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, Function | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from same_scope(child)


def bound(statement: ast.AST) -> set[str]:
    nodes = list(same_scope(statement))
    own = {n for c in nodes if isinstance(c, ast.comprehension) for n in ast.walk(c.target)}
    names = set()
    for node in nodes:
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in own:
            names.add(node.id)
        elif isinstance(node, ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return names


def replaced(statement: ast.stmt) -> set[str]:
    """Return the names whose earlier value is gone for certain after this statement."""
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {name for target in targets for name in bound(target)}
    return bound(statement) if isinstance(statement, Definition | ast.ImportFrom) else set()


def globals_read(statement: ast.AST) -> tuple[set[str], set[str]]:
    """Return the globals that it reads when it runs, and those that its functions read later."""
    now: set[str] = set()
    later: set[str] = set()
    tables = [(symtable.symtable(ast.unparse(statement), "<slice>", "exec"), now)]
    while tables:
        table, names = tables.pop()
        is_class = table.get_type() == "class"  # In its body, `SIZE = SIZE` reads the global.
        for symbol in table.get_symbols():
            if (symbol.is_global() or is_class) and symbol.is_referenced():
                names.add(symbol.get_name())
            if symbol.is_declared_global():
                names.add(symbol.get_name())
        for child in table.get_children():
            is_comprehension = ".0" in child.get_identifiers()
            is_deferred = child.get_type() == "function" and not is_comprehension
            tables.append((child, later if is_deferred else names))
    for node in same_scope(statement):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            now.add(node.target.id)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
            now.add(node.id)
    return now, later


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class Link(enum.Enum):
    IS = enum.auto()
    IS_PART_OF = enum.auto()
    HOLDS = enum.auto()


Links = set[tuple[Link, str]]
# A name, and whether the objects that it holds are meant too.
Changes = set[tuple[str, bool]]


class Aliases:
    """Which names of one scope may share an object, at any time."""

    def __init__(self, result_of: Callable[[ast.Call, "Aliases"], Links | None]) -> None:
        """`result_of` gives the links of a call into the user's code, and None for any other."""
        self._result_of = result_of
        self._links: dict[str, Links] = collections.defaultdict(set)

    def learn(self, statements: Iterable[ast.AST]) -> None:
        for node in (node for statement in statements for node in same_scope(statement)):
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assign(target, node.value)
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                self._assign(node.target, node.value)
            elif isinstance(node, ast.For | ast.comprehension):
                self.add(node.target, parts(self.of(node.iter)))
            elif isinstance(node, ast.withitem) and node.optional_vars:
                self._assign(node.optional_vars, node.context_expr)
            elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
                stored = node.args if method.attr in _STORING else []
                self._store(method.value, self.of_all(stored))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            for each, item in zip(target.elts, value.elts, strict=True):
                self._assign(each, item)
        else:
            self.add(target, self.of(value))

    def add(self, target: ast.expr, links: Links) -> None:
        if isinstance(target, ast.Name):
            self._links[target.id] |= links
        elif isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self.add(each.value if isinstance(each, ast.Starred) else each, parts(links))
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self._store(target.value, links)

    def _store(self, holder: ast.expr, links: Links) -> None:
        for link, name in self.of(holder):
            if link is not Link.HOLDS:
                self._links[name] |= holding(links)

    def of(self, node: ast.AST | None) -> Links:
        """Return how the value of an expression is related to the names in it."""
        if isinstance(node, ast.Name):
            return {(Link.IS, node.id)}
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
            return parts(self.of(node.value))
        if isinstance(node, ast.IfExp):
            return self.of_all([node.body, node.orelse])
        if isinstance(node, ast.BoolOp):
            return self.of_all(node.values)
        if isinstance(node, ast.NamedExpr):
            return self.of(node.value)
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return holding(self.of_all(node.elts))
        if isinstance(node, ast.Dict):
            return holding(self.of_all(node.values))
        if isinstance(node, _COMPREHENSIONS):
            return holding(self.of(node.value if isinstance(node, ast.DictComp) else node.elt))
        return self._of_call(node) if isinstance(node, ast.Call) else set()

    def of_all(self, nodes: Iterable[ast.AST]) -> Links:
        return {link for node in nodes for link in self.of(node)}

    def _of_call(self, call: ast.Call) -> Links:
        if (own := self._result_of(call, self)) is not None:
            return own
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        if last_name(call.func) in _VIEWS:
            return parts(self.of_all([*receiver, *call.args[:1]]))
        is_collection = last_name(call.func) in _COLLECTIONS
        return holding(self.of_all([*receiver, *arguments(call)])) if is_collection else set()

    def reach(self, changes: Iterable[tuple[str, bool]]) -> Changes:
        """Return all that changes along with these."""
        found: Changes = set()
        pending = list(changes)
        while pending:
            if (change := pending.pop()) not in found:
                found.add(change)
                pending += changed(self._links.get(change[0], set()), is_deep=change[1])
        return found

    def resolved(self, links: Links) -> Links:
        """Follow links through this scope's own names."""
        found: Links = set()
        pending = list(links)
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += through(each[0], self._links.get(each[1], set()))
        return found


def parts(links: Links) -> Links:
    return {(Link.IS_PART_OF, name) for _, name in links}


def holding(links: Links) -> Links:
    return {(Link.HOLDS, name) for _, name in links}


def through(link: Link, links: Links) -> Links:
    if link is Link.IS:
        return links
    return holding(links) if link is Link.HOLDS else parts(links)


def changed(links: Links, *, is_deep: bool) -> Changes:
    """Return what changes when a value with these links is changed in place."""
    return {
        (name, is_deep or link is Link.IS_PART_OF)
        for link, name in links
        if is_deep or link is not Link.HOLDS
    }

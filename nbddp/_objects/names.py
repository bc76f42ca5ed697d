"""Which global names a cell or a function uses. Runs in any process: it looks at code and runs none of it.

The answer errs towards too many reads, because a missing name fails a cell while a spare one only costs time.
"""

from __future__ import annotations

import ast
import dis
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

_DYNAMIC = frozenset({"globals", "eval", "exec"})
_DYNAMIC_AT_TOP = _DYNAMIC | {"locals", "vars", "dir"}
#: Cell magics whose body is only text.
_NOT_PYTHON = frozenset({"writefile", "file", "bash", "sh", "script", "html", "markdown", "latex", "javascript", "js"})
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
QUERY_VARIABLE = re.compile(r"(?<!\w)@([^\W\d]\w*)")  # pandas: df.query("age > @limit")
_SHELL_VARIABLE = re.compile(r"\$(\w+)|\{([^{}]*)\}")


@dataclass
class Names:
    #: Names whose earlier value the code may read.
    reads: set[str] = field(default_factory=set)
    #: Names that it may bind or delete.
    writes: set[str] = field(default_factory=set)
    #: The writes that happen whenever the code runs to its end.
    binds: set[str] = field(default_factory=set)
    #: Of a cell: the names that the functions and classes which it defines read.
    later: set[str] = field(default_factory=set)
    #: Words in strings that a library or a magic may look up as names.
    mentions: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    #: The top-level modules that it imports.
    imports: set[str] = field(default_factory=set)
    #: It computes names (`eval`, `globals()`), so it may read any.
    dynamic: bool = False


@functools.lru_cache(maxsize=4096)
def of_code(code: CodeType) -> Names:
    """The names that a function's code uses, nested functions included. The result is shared: do not change it."""
    names = Names()
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.reads.add(op.argval)
        elif op.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            names.writes.add(op.argval)
        elif op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.attributes.add(op.argval)
        elif op.opname == "IMPORT_NAME":
            names.imports.add(op.argval.partition(".")[0])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = of_code(constant)
            for part in ("reads", "writes", "mentions", "attributes", "imports"):
                getattr(names, part).update(getattr(inner, part))
        elif isinstance(constant, str) and names.attributes & {"query", "eval"}:
            names.mentions.update(QUERY_VARIABLE.findall(constant))
    names.dynamic = not _DYNAMIC.isdisjoint(names.reads)
    return names


def steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Its instructions, each on one variable: Python 3.13 joins two, as in `STORE_FAST_LOAD_FAST`."""
    for step in dis.get_instructions(code):
        if len(halves := re.findall(r"(?:LOAD|STORE)_FAST", step.opname)) == 2:
            yield from (step._replace(opname=half, argval=name) for half, name in zip(halves, step.argval, strict=True))
        else:
            yield step


def of_cell(tree: ast.Module) -> Names:
    """The names that a cell uses. One that it always binds before reading does not count as read."""
    walker = _CellWalker()
    walker.block(tree.body)
    walker.names.binds = walker.bound
    return walker.names


def imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    return [alias.asname or alias.name.partition(".")[0] for alias in node.names if alias.name != "*"]


class _CellWalker(ast.NodeVisitor):
    """Walks top-level code in the order in which it runs, tracking the names that are certain to be bound."""

    def __init__(self) -> None:
        self.names = Names()
        self.bound: set[str] = set()

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def maybe(self, *nodes: ast.AST | None) -> set[str]:
        """Walk code that may not run, and return what would be bound after it."""
        before = set(self.bound)
        self.block(nodes)
        after, self.bound = self.bound, before & self.bound
        return after

    def read(self, name: str) -> None:
        if name not in self.bound:
            self.names.reads.add(name)

    def bind(self, *names: str | None) -> None:
        self.names.writes.update(filter(None, names))
        self.bound.update(filter(None, names))

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.bind(node.id)
            return
        self.read(node.id)
        self.names.dynamic |= node.id in _DYNAMIC
        if isinstance(node.ctx, ast.Del):
            self.names.writes.add(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.names.attributes.add(node.attr)
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.block([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.block([node.annotation, node.value, node.target if node.value else None])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read(node.target.id)
        self.block([node.value, node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self.maybe(node.target)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self.bound = self.maybe(*node.body) & self.maybe(*node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self.maybe(node.target, *node.body)
        self.maybe(*node.orelse)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self.maybe(*node.body)
        self.maybe(*node.orelse)

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        self.block(node.items)
        self.maybe(*node.body)  # a context manager may swallow an error half-way

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try) -> None:
        self.maybe(*node.body, *node.orelse)
        for handler in node.handlers:
            caught = ast.Name(handler.name, ast.Store()) if handler.name else None
            self.maybe(handler.type, caught, *handler.body)
        self.block(node.finalbody)

    visit_TryStar = visit_Try  # type: ignore[assignment,unused-ignore]

    def visit_match_case(self, node: ast.match_case) -> None:
        captures = (getattr(part, "name", None) or getattr(part, "rest", None) for part in ast.walk(node.pattern))
        self.maybe(node.pattern, *(ast.Name(name, ast.Store()) for name in captures if name), node.guard, *node.body)

    def visit_Import(self, node: ast.Import) -> None:
        self.names.imports.update(alias.name.partition(".")[0] for alias in node.names)
        self.names.attributes.update(part for alias in node.names for part in alias.name.split("."))
        self.bind(*imported_names(node))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self.names.imports.add((node.module or "").partition(".")[0])
        self.bind(*imported_names(node))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._scope(node, own=node.name)
        self.bind(node.name)

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._scope(ast.copy_location(ast.Expr(node), node))

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        bound, writes = set(self.bound), set(self.names.writes)
        for loop in node.generators:
            self.block([loop.iter, loop.target, *loop.ifs])
        self.block([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        leaked = {part.target.id for part in ast.walk(node) if isinstance(part, ast.NamedExpr)}
        self.bound, self.names.writes = bound, writes | leaked

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_Subscript(self, node: ast.Subscript) -> None:
        key = _text(node.slice)
        if key is None or ast.unparse(node.value) != "globals()":
            self.generic_visit(node)
        else:
            self.visit_Name(ast.Name(key, node.ctx))

    def visit_Call(self, node: ast.Call) -> None:
        texts = [text for text in map(_text, node.args) if text is not None]
        if isinstance(node.func, ast.Name) and node.func.id in _DYNAMIC_AT_TOP:
            if node.func.id in ("eval", "exec") and texts and len(node.args) == 1:
                self._mention(texts[0])
                return
            self.names.dynamic |= not node.args
        elif isinstance(node.func, ast.Attribute) and texts:
            if node.func.attr in ("run_line_magic", "run_cell_magic"):
                self._mention(" ".join(texts[1 : 2 if texts[0] in _NOT_PYTHON else None]))
            elif node.func.attr in ("system", "getoutput"):
                self._mention(" ".join(map("".join, _SHELL_VARIABLE.findall(texts[0]))))
            elif node.func.attr in ("query", "eval"):
                self.names.mentions.update((QUERY_VARIABLE if "@" in texts[0] else _IDENTIFIER).findall(texts[0]))
        self.generic_visit(node)

    def _mention(self, source: str) -> None:
        words = set(_IDENTIFIER.findall(source))
        self.names.mentions |= words - self.bound
        self.names.attributes |= words
        self.names.dynamic |= any(f"{word}(" in source.replace(f".{word}(", "") for word in _DYNAMIC)

    def _scope(self, node: ast.stmt, own: str = "") -> None:
        """Let the compiler say which names of a nested scope are global."""
        module = ast.fix_missing_locations(ast.Module([node], []))
        inner = of_code(compile(module, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))
        self.names.later |= inner.reads
        for name in inner.reads - {own}:
            self.read(name)
        if own in inner.reads:  # recursion, or `class Net(Net)`
            self.names.mentions |= {own} - self.bound
        for part in ("writes", "mentions", "attributes", "imports"):
            getattr(self.names, part).update(getattr(inner, part))
        self.names.dynamic |= inner.dynamic


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None

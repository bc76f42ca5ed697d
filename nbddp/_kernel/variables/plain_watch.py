"""Watches a plain cell for writes, from before its first statement until it ends. Runs in the kernel."""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Iterator, Set

from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._kernel.variables.plain_code import Reach
from nbddp._objects import names as analysis
from nbddp._protocol.records import Key
from nbddp._rules.observed.doubts import WRITING, Stores
from nbddp._rules.observed.marks import Marks

_CHANGING = WRITING | {"append", "extend", "insert", "remove"}


class PlainWatch:
    def __init__(self, side: NotebookSide) -> None:
        self._observer = side.observer
        self._marks = Marks(side.observer, lambda name: side.ledger.is_apart(name) or name in side.behind)
        self._keys: set[Key] = set()
        self._functions: list[types.CodeType] = []
        self._words: set[str] = set()
        self._stores = False

    def begin(self, cell: ast.Module, reach: Reach, words: Set[str]) -> ast.Module:
        """Also for the code that a magic in the cell runs. `words` are the names and attributes that it mentions."""
        self._keys |= reach.keys
        self._functions += reach.functions
        self._words |= words
        self._stores |= any(map(_stores, ast.walk(cell)))
        self._observer.watch(reach.keys)
        self._marks.visit(cell)
        return ast.fix_missing_locations(cell)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The ledger learns what the cell has written so far, and nbddp's own writes are not taken for the cell's."""
        self._settle()
        try:
            yield
        finally:
            self._observer.watch(self._keys)

    def end(self) -> None:
        self._settle()
        self._marks.remove()
        self._keys, self._functions, self._words, self._stores = set(), [], set(), False

    def _settle(self) -> None:
        observer, words, idle, may_run = self._observer, set(self._words), set(self._functions), set()
        # A method counts only if something names it. Python itself calls the special ones, and torch `forward`.
        while named := {c for c in idle if c.co_name in words or c.co_name in ("__call__", "forward", "<lambda>")}:
            idle -= named
            may_run |= named
            for used in map(analysis.of_code, named):
                words |= used.reads | used.attributes
        observer.doubts.consider(self._keys, may_run, words, observer.sees_attributes_of)
        if self._stores or any(Stores.of(code).parts for code in may_run):
            observer.doubts.consider_names(self._keys)
        observer.settle()


def _stores(node: ast.AST) -> bool:
    """Whether it writes into an object, and does not only bind a name."""
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return True
        case ast.Attribute(attr=name):
            return name in _CHANGING or (name.endswith("_") and not name.endswith("__"))
    return False

"""What a plain cell can get at, found by walking the notebook's live objects. Runs in the kernel, before the cell.

The walk is bounded and runs no code of the user's. When it cannot be sure, the answer is everything that was left on
the ranks, so a plain cell never reads a stale value.
"""

from __future__ import annotations

import gc
import logging
import sys
import types
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects import names as analysis
from nbddp._objects.kinds.base import ATOMS
from nbddp._objects.origins import is_library
from nbddp._objects.table import UNBOUND, Table
from nbddp._protocol.records import Key
from nbddp._rules.ledger import EVERY

_log = logging.getLogger(__name__)
#: How many objects to look at: when a value may be stale, and when only a notice depends on it.
_MOST_FOR_VALUES, _MOST_FOR_NOTICES = 200_000, 2_000


@dataclass
class Reach:
    """What a plain cell can get at."""

    names: set[str]
    keys: set[Key]
    #: The code of the user's own functions and methods.
    functions: list[types.CodeType]
    #: The keys to pull before it runs.
    behind: set[Key]


def reach(side: NotebookSide, roots: Set[str], everything: bool) -> Reach:
    walk, ledger = _Walk(side.table, _MOST_FOR_VALUES if side.behind else _MOST_FOR_NOTICES), side.ledger
    try:
        walk.run(roots)
    except Exception:  # a proxy or a tensor subclass that refuses to be looked into may lead anywhere
        _log.debug("a plain cell's inputs could not be followed", exc_info=True)
        walk.complete = False
    everything = everything or "__main__" in walk.names
    keys = set(ledger) if everything else ledger.reach([*walk.names, *walk.keys], EVERY)
    return Reach(walk.names, keys, walk.functions, keys & side.behind if walk.complete else set(side.behind))


class _Walk:
    def __init__(self, table: Table, most: int) -> None:
        self._table, self._most = table, most
        self._pending: list[Any] = []
        self.names: set[str] = set()
        self.keys: set[Key] = set()
        self.functions: list[types.CodeType] = []
        self.complete = True

    def run(self, roots: Iterable[str]) -> None:
        variables = self._table.namespace.variables
        seen: dict[int, Any] = {id(variables): variables}  # it holds them, so that no id is used again
        self._read(roots)
        while self._pending and len(seen) < self._most:
            obj = self._pending.pop()
            if type(obj) in ATOMS or obj is UNBOUND or id(obj) in seen or isinstance(obj, types.ModuleType):
                continue
            seen[id(obj)] = obj
            if type(obj) is dict and "__spec__" in obj:  # a module's globals
                continue
            if key := self._table.keys.get(id(obj)):
                self.keys.add(key)
            self._pending += self._members(obj)
        if self._pending:
            self.complete = False

    def _read(self, names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        self._pending += map(self._table.namespace.get, new)

    def _members(self, obj: Any) -> list[Any]:
        torch = sys.modules.get("torch")
        if isinstance(obj, types.FunctionType):
            if not is_library(obj.__module__ or "builtins"):
                self.functions.append(obj.__code__)
            if obj.__globals__ is self._table.namespace.variables:
                used = analysis.of_code(obj.__code__)
                self._read(used.reads)
                self.complete = self.complete and not used.dynamic
            return [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        if isinstance(obj, type):
            return [*vars(obj).values(), *obj.__bases__] if not is_library(str(obj.__module__)) else []
        if isinstance(obj, types.GeneratorType | types.CoroutineType):
            self.complete = False
            return []
        if torch and isinstance(obj, torch.Tensor) and not torch.nn.parameter.is_lazy(obj):
            has_storage = obj.layout is torch.strided and type(obj).__module__ != "__main__"
            return [obj.untyped_storage() if has_storage else None, obj.grad if obj.is_leaf else None]
        if torch and isinstance(obj, torch.UntypedStorage):
            if not obj.resizable() and id(obj) not in self._table.keys:  # it may lie over a shared array
                self.complete = False
            return []
        if type(obj).__name__ in ("ndarray", "memmap"):
            return [obj.base, *(obj.flat[: self._most] if obj.dtype == object else ())]
        return [type(obj), *gc.get_referents(obj)]

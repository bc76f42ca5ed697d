"""Shallow copies of what libraries keep in their modules, to find what has changed there. Runs in the kernel.

It covers each module's variables, its classes, and the objects and containers a few steps below them. It runs none of a
library's code, except the `__eq__` of a value that has been replaced.
"""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbddp._compat.import_hooks import is_fully_imported
from nbddp._compat.object_internals import write_count
from nbddp._objects.kinds.base import ATOMS, own_dict
from nbddp._objects.origins import HEAP_TYPE, IMMUTABLE_TYPE
from nbddp._objects.table import UNBOUND
from nbddp._process_state.libraries import relevance
from nbddp._process_state.libraries.following import ATTRIBUTE, ITEM, MEMBER, Difference, Path

_DEEPEST = 3
#: A container with more entries is a table of data, whose entries are not looked into.
_MOST_ENTRIES = 32
_CONTAINERS: dict[type, str] = {
    dict: ITEM,
    collections.OrderedDict: ITEM,
    collections.defaultdict: ITEM,
    list: MEMBER,
    set: MEMBER,
}
_LEAVES = ATOMS | {tuple, frozenset, types.FunctionType, types.BuiltinFunctionType, property, staticmethod, classmethod}


@dataclass(slots=True)
class _Holder:
    path: Path
    how: str
    live: Any
    copy: Any
    #: Where Python counts the writes to a dict, and the count when it was copied. Comparing takes ten times as long.
    writes: Any = None
    copied_at: int = -1

    def has_changed(self) -> bool:
        try:
            return self.copy.__eq__(self.live) is not True
        except Exception:  # a new value, such as an array, was compared with the old one
            return True

    def copy_again(self) -> None:
        self.copied_at = self.writes.value if self.writes is not None else -1
        self.copy = self.live.copy() if type(self.live) in (dict, list, set) else dict(dict.items(self.live))


class Baseline:
    def __init__(self) -> None:
        self._holders: dict[int, _Holder] = {}  # by the id of the live dict, list or set
        self._modules: set[str] = set()

    def extend(self, report: bool = False) -> list[Difference]:
        """Take in the modules that are new. To `report` is to return all that they hold, as if it had been added."""
        known = len(self._holders)
        for name in [name for name in list(sys.modules) if name not in self._modules]:
            if is_fully_imported(name):
                self._modules.add(name)
                module = sys.modules.get(name)
                if (
                    relevance.home_of(module) == name
                    and own_dict(module).get("__spec__")
                    and relevance.is_watched(name)
                ):
                    self._add((name,), ATTRIBUTE, own_dict(module))
        new = list(self._holders.values())[known:] if report else []
        return [found for holder in new for found in _between(holder, type(holder.copy)())]

    def differences(self) -> list[Difference]:
        """Since the last call."""
        found: list[Difference] = []
        for holder in [h for h in self._holders.values() if h.writes is None or h.writes.value != h.copied_at]:
            if holder.writes is not None or holder.has_changed():
                before = holder.copy
                holder.copy_again()
                found += _between(holder, before)
        return found

    def _add(self, path: Path, how: str, live: Any, counted: bool = True) -> None:
        if id(live) in self._holders:
            return
        writes = write_count(live) if counted and how != MEMBER else None
        holder = self._holders[id(live)] = _Holder(path, how, live, None, writes)
        holder.copy_again()
        copy = holder.copy
        if how == MEMBER or len(path) > _DEEPEST or (how == ITEM and len(copy) > _MOST_ENTRIES):
            return
        for key, value in copy.items():
            if type(value) in _LEAVES or type(key) is not str:
                continue
            if issubclass(type(value), type) or not relevance.is_bookkeeping(key):
                self._look_into((*path, (how, key)), value)

    def _look_into(self, path: Path, value: Any) -> None:
        cls = type(value)
        if cls is dict and "__spec__" in value:  # another module's variables
            return
        if cls in _CONTAINERS:
            self._add(path, _CONTAINERS[cls], value)
        elif issubclass(cls, type):
            is_at_home = len(path) == 2 and vars(value).get("__module__") == path[0]
            if is_at_home and value.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE:
                self._add(path, ATTRIBUTE, gc.get_referents(vars(value))[0])
        elif len(path) <= _DEEPEST and relevance.is_worth_a_look(cls):
            if type(attributes := own_dict(value)) is dict:
                self._add(path, ATTRIBUTE, attributes, counted=False)  # from Python 3.13 they bypass their dict
            if issubclass(cls, dict):
                self._add(path, ITEM, value)


def _between(holder: _Holder, old: Any) -> Iterator[Difference]:
    new = holder.copy
    if holder.how == MEMBER:
        old, new = ({id(member): member for member in members} for members in (old, new))
    for key in (*new, *(key for key in old if key not in new)):
        if (was := old.get(key, UNBOUND)) is not (value := new.get(key, UNBOUND)):
            yield Difference(holder.path, holder.how, key, was, value)

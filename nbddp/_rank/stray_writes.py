"""Finds what a cell has changed without naming it: gradients after `loss.backward()`, a list that a global hook fills.

To scan all that a rank holds after every cell would mean reading all of its tensors. This looks only at their counts of
writes, and at what each container and object refers to. The scan then takes in whatever looks different.
"""

from __future__ import annotations

import gc
from collections.abc import Collection, Set
from typing import Any

import torch

from nbddp._compat.pytorch import copying
from nbddp._objects.kinds.base import ATOMS, CONTAINERS
from nbddp._objects.table import Table
from nbddp._protocol.records import Key, Kind, Trait

_HOLDERS = (Kind.LIST, Kind.DICT, Kind.SET, Kind.OBJECT, Kind.CELL)


class StrayWrites:
    def __init__(self, table: Table, named: Collection[str]) -> None:
        """Before a cell. What it has `named` is scanned anyway."""
        self._entries = entries = table.entries
        tensor = Kind.TENSOR
        self._tensors = {key: _of_tensor(e.obj) for key, e in entries.items() if e.record and e.record.kind is tensor}
        self._looks: dict[Key, object] = {}
        #: Kept alive, or a new number could have an old one's address.
        self._atoms: list[Any] = []
        pending: list[Key] = [key for key in entries if isinstance(key, str) and key not in named]
        seen = {*named, *pending}
        while pending:
            entry = entries.get(key := pending.pop())
            if not (entry and entry.record) or entry.record.traits & Trait.TRAINABLE:  # it changes only when it is used
                continue
            if isinstance(key, int) and entry.record.kind in (*_HOLDERS, Kind.BULK):
                self._looks[key] = self._look(key)
                if entry.record.kind is not Kind.BULK:
                    self._atoms += [member for member in _members(entry.obj) if type(member) in ATOMS]
            if entry.record.kind not in (Kind.BULK, Kind.TENSOR):
                pending += (new := set(entry.record.refs) - seen)
                seen |= new

    def changed(self, scanned: Set[Key]) -> list[Key]:
        entries, tensors, looks = self._entries, self._tensors, self._looks
        found = [k for k in tensors.keys() - scanned if k in entries and _of_tensor(entries[k].obj) != tensors[k]]
        found += (key for key in looks.keys() - scanned if key in entries and self._look(key) != looks[key])
        return sorted(found, key=str)

    def _look(self, key: Key) -> object:
        entry = self._entries[key]
        if entry.record and entry.record.kind is Kind.BULK:
            return type(entry.obj) in CONTAINERS and len(entry.obj)
        return [*map(id, _members(entry.obj))]


def _members(obj: Any) -> list[Any]:
    """An instance's `__dict__` has no record of its own, so its values count as the instance's."""
    direct = gc.get_referents(obj)
    inner = () if type(obj) in CONTAINERS else (member for member in direct if type(member) is dict)
    return direct + gc.get_referents(*inner)


def _of_tensor(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor):
        return None
    grad = tensor.grad if tensor.is_leaf else None
    return copying.version_of(tensor), grad is not None and (id(grad), copying.version_of(grad))

"""Frees memory when a plain cell would. A rank's table holds its objects strongly, and so would keep them.

An object is let go once nothing but the table holds it. One with changes to report stays, but not on the GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch

from nbddp._compat.pytorch.use_counts import is_held_by_torch
from nbddp._objects.buffers import devices
from nbddp._objects.kinds import dtensors, tensors
from nbddp._objects.scan import Scan
from nbddp._objects.table import Entry, Table
from nbddp._protocol.records import Key, Kind, Trait


class Releasing:
    def __init__(self, table: Table) -> None:
        self._table = table
        #: What the kernel has yet to hear was let go.
        self.released: list[Key] = []
        #: What released objects referred to. No name may lead to these now, yet the notebook needs their changes.
        self.adrift: set[Key] = set()
        #: What holds GPU memory, and can lose its last holder with no name being touched, as in `model.half()`.
        self._watched: list[tuple[Key, Entry]] = []

    def begin_on_gpu(self) -> None:
        entries = self._table.entries
        self._release_gradients()
        records = {key: entry.record for key, entry in entries.items() if isinstance(key, int) and entry.record}
        on_gpu = {key for key, record in records.items() if record.traits & Trait.GPU}
        containers = (key for key, record in records.items() if record.kind in (Kind.DICT, Kind.LIST))
        holders = [key for key in containers if not on_gpu.isdisjoint(records[key].refs)]
        self._watched = [(key, entries[key]) for key in (*on_gpu, *holders)]
        self.release(())

    def end(self) -> None:
        self._watched = []

    def release(self, names: Iterable[str]) -> None:
        """After a statement, which may have deleted or rebound these names."""
        entries = self._table.entries
        pending: list[Key] = []
        for entry in map(entries.get, names):
            pending += entry.record.refs if entry and entry.record else ()
        pending += [key for key, watched in self._watched if _held_once(watched)]
        dropped = False
        while unheld := {key for key in pending if isinstance(key, int) and _is_unheld(entries.get(key))}:
            pending, dropped = self._let_go(unheld), True
        if dropped:
            self._watched = [(key, entry) for key, entry in self._watched if entries.get(key) is entry]

    def _let_go(self, keys: set[int]) -> list[Key]:
        """Together, so that the host waits for the GPU once. Returns what they held."""
        table, held = self._table, list[Key]()
        scan = Scan(table, 0)
        scan.visit(keys, only=keys)
        for key, entry in [(key, table.entries[key]) for key in keys]:
            if table.entries.get(key) is not entry or not entry.record:  # it went with another
                continue
            if entry.record.same(scan.records[key]):
                held += entry.record.refs
                self.adrift.update(entry.record.refs)
                table.drop([key])
                self.released.append(key)
            elif entry.record.kind is Kind.STORAGE and entry.obj.device.type != "cpu":
                table.put(key, Entry(devices.as_bytes(entry.obj).cpu().untyped_storage(), entry.record))
                self.adrift.add(key)
            if table.entries.get(key) is not entry:
                entry.obj = None
        return held

    def _release_gradients(self) -> None:
        """`zero_grad` must free the last cell's gradients, and does so in the middle of a statement."""
        table = self._table
        for entry in list(table.entries.values()):
            grad = entry.obj.grad if isinstance(entry.obj, torch.nn.Parameter) else None
            if grad is not None and grad.is_cuda:
                dense = tensors.is_ordinary(grad) and not dtensors.is_shard(grad) and tensors.is_readable(grad)
                parts = [grad, grad.untyped_storage()] if dense else [grad]
                keys = [key for part in parts if (key := table.keys.get(id(part)))]
                table.drop(keys)
                self.released += keys


def _references(entry: Entry) -> int:
    return sys.getrefcount(entry.obj)


_ONE_HOLDER = _references(Entry([], None))


def _is_unheld(entry: Entry | None) -> bool:
    return entry is not None and entry.record is not None and _held_once(entry)


def _held_once(entry: Entry) -> bool:
    return _references(entry) <= _ONE_HOLDER and not is_held_by_torch(entry.obj)

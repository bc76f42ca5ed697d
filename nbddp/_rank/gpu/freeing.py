"""Frees memory when a plain cell would. A rank's table holds its objects strongly, and so would keep them.

An object is let go once nothing but the table holds it. One with changes to report stays, but not on the GPU.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch

from nbddp._compat.patching import around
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
        pending = [ref for name in names if (e := entries.get(name)) and e.record for ref in e.record.refs]
        pending += compress((key for key, _ in self._watched), (_held_once(entry) for _, entry in self._watched))
        dropped = False
        while pending:
            entry = entries.get(key := pending.pop())
            if isinstance(key, str) or not entry or not entry.record or not _held_once(entry):
                continue
            scan = Scan(self._table, 0)
            scan.visit([key], only={key})
            if entry.record.same(scan.records[key]):
                pending += entry.record.refs
                self.adrift.update(entry.record.refs)
                self._table.drop([key])
                self.released.append(key)
            elif entry.record.kind is Kind.STORAGE and entry.obj.device.type != "cpu":
                self._table.put(key, Entry(devices.as_bytes(entry.obj).cpu().untyped_storage(), entry.record))
                self.adrift.add(key)
            if entries.get(key) is not entry:
                entry.obj, dropped = None, True
            del scan, entry
        if dropped:
            self._watched = [(key, entry) for key, entry in self._watched if entries.get(key) is entry]

    def _release_gradients(self) -> None:
        """`zero_grad` must free the last cell's gradients, and does so in the middle of a statement."""
        table = self._table
        for entry in list(table.entries.values()):
            if isinstance(entry.obj, torch.nn.Parameter) and (grad := entry.obj.grad) is not None and grad.is_cuda:
                dense = tensors.is_ordinary(grad) and not dtensors.is_shard(grad) and tensors.is_readable(grad)
                parts = [grad, grad.untyped_storage()] if dense else [grad]
                keys = [key for part in parts if (key := table.keys.get(id(part)))]
                table.drop(keys)
                self.released += keys


def after_conversions(then: Callable[[torch.nn.Module], None]) -> None:
    """After `Module.to` and its like. Inside a function or a loop, the end of the statement may be hours away."""
    busy = threading.Lock()

    def convert(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if busy.locked() or threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)  # it calls itself for each part of the module
        with busy:
            converted = original(module, *args, **kwargs)
            then(module)
        return converted

    around(torch.nn.Module, "_apply", convert)


def _references(entry: Entry) -> int:
    return sys.getrefcount(entry.obj)


_ONE_HOLDER = _references(Entry([], None))


def _held_once(entry: Any) -> bool:
    if _references(entry) > _ONE_HOLDER:
        return False
    if isinstance(entry.obj, torch.UntypedStorage):
        return bool(torch._C._storage_Use_Count(entry.obj._cdata) == 1)
    return not torch.is_tensor(entry.obj) or bool(getattr(entry.obj, "_use_count", int)() == 1)

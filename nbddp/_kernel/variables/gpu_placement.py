"""Keeps each side's models whole on that side's device. Runs in the kernel, for both directions.

In the ledger, `Trait.GPU` means where a tensor lives *on the ranks*, so that new ranks place it rightly too. The
notebook sends a tensor to their GPUs by moving it to its own, and never takes one off them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import Table
from nbddp._protocol.records import Key, Kind, Record, Trait
from nbddp._rules.ledger import Ledger


class _Sides(NamedTuple):
    """Whether something was on a GPU when the two sides last agreed on it."""

    ranks: bool
    notebook: bool

    def on_ranks_after(self, record: Record) -> bool:
        return self.ranks or (_on_gpu(record) and not self.notebook)


class Placement:
    def __init__(self, table: Table, ledger: Ledger) -> None:
        self._table, self._ledger = table, ledger
        #: For each module, the key of the last tensor in each of its slots that the ranks have heard of.
        self._slots: dict[Key, dict[str, Key]] = {}
        self._any_gpu = False

    def note(self, records: Iterable[Record]) -> None:
        """After these have crossed, in either direction."""
        tensors = [record for record in records if record.kind is Kind.TENSOR]
        self._any_gpu = self._any_gpu or any(map(_on_gpu, tensors))
        if tensors and self._any_gpu:
            from nbddp._objects.module_placement import slots

            keys, before, self._slots = self._table.keys, self._slots, {}
            for key, module in self._modules().items():
                known = {name: keys[id(t)] for name, t in slots(module).items() if id(t) in keys}
                self._slots[key] = before.get(key, {}) | known

    def _modules(self) -> dict[Key, Any]:
        entries = self._table.entries.items()
        return _modules_among({k: e.obj for k, e in entries if e.record and e.record.traits & Trait.TRAINABLE})

    def _sides(self, key: Key) -> _Sides | None:
        entry, record = self._table.entries.get(key), self._ledger.notebook.get(key)
        if record is None:
            return None
        return _Sides(_on_gpu(record), bool(entry and entry.record and _on_gpu(entry.record)))

    def _inherited(self, objects: Mapping[Key, Any]) -> dict[Key, _Sides]:
        """For the tensors of the modules among `objects`: what held for their slots, or else for their module."""
        from nbddp._objects.module_placement import places

        keys = {id(obj): key for key, obj in objects.items()}

        def before(module: Any) -> dict[str, _Sides]:
            last = self._slots.get(keys[id(module)], {})
            return {name: sides for name, key in last.items() if (sides := self._sides(key))}

        found = places(list(_modules_among(objects).values()), before, lambda tensor: False)
        return {keys[id(tensor)]: sides for tensor, sides in found if id(tensor) in keys}

    def for_ranks(self, scan: Scan, changed: Mapping[Key, Record]) -> dict[Key, Record]:
        """The notebook's changes, with where each tensor belongs on the ranks. Call it before the scan is committed."""
        if not self._any_gpu or not any(record.kind in (Kind.TENSOR, Kind.STORAGE) for record in changed.values()):
            return dict(changed)
        inherited = self._inherited({key: obj for key, obj in scan.objects.items() if isinstance(key, int)})
        wanted: dict[Key, bool] = {}
        for key, record in changed.items():
            if record.kind in (Kind.TENSOR, Kind.STORAGE) and (sides := self._sides(key) or inherited.get(key)):
                wanted[key] = sides.on_ranks_after(record)
        for key in [key for key in wanted if changed[key].kind is Kind.TENSOR]:
            wanted.setdefault(changed[key].storage, wanted[key])
        return {key: _placed(record, wanted[key]) if key in wanted else record for key, record in changed.items()}

    def from_cpu_ranks(self, records: dict[Key, Record]) -> None:
        """They have no GPU to keep a tensor on or take it off, so it stays where GPU ranks had it."""
        if not self._any_gpu:
            return
        for key, record in records.items():
            if record.kind is Kind.TENSOR and (sides := self._sides(key)):
                records[key] = _placed(record, sides.ranks)

    def made_on_cpu_ranks(self, arrived: Mapping[Key, Record]) -> None:
        """Once the notebook has them: a module's new tensors, too, go to the GPUs if the rest of it does."""
        if self._any_gpu and any(record.kind is Kind.TENSOR for record in arrived.values()):
            objects = {key: entry.obj for key, entry in self._table.entries.items()}
            for key, sides in self._inherited(objects).items():
                if sides.ranks and key in arrived:
                    self._ledger.place_on_gpu(key)

    def only_on_ranks_gpus(self) -> set[Key]:
        """The parameters that are on the ranks' GPUs and on the notebook's CPU."""
        entries = self._table.entries
        on_gpus = (key for key, r in self._ledger.notebook.items() if r.traits & Trait.PARAMETER and _on_gpu(r))
        return {key for key in on_gpus if key in entries and getattr(entries[key].obj, "is_cpu", False)}

    def keep_in_notebook(self, patch: Patch) -> None:
        """Have a patch that is about to begin put the ranks' new tensors with their modules."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():  # then all of the notebook is on the CPU
            return
        from nbddp._objects.module_placement import places, slots

        modules = list(self._modules().values())
        before = {id(m): {name: str(t.device) for name, t in slots(m).items()} for m in modules}

        def move() -> None:
            made = {id(obj): key for key, obj in patch.objects.items() if key not in self._table.entries}
            new = _modules_among({key: patch.objects[key] for key in made.values()}).values()

            def follows(tensor: Any) -> bool:
                return id(tensor) in made and _on_gpu(patch.records[made[id(tensor)]])

            for tensor, device in places([*modules, *new], lambda module: before.get(id(module), {}), follows):
                if id(tensor) in made and patch.records[made[id(tensor)]].kind is Kind.TENSOR and device != "meta":
                    for part in (tensor, tensor.grad if tensor.is_leaf else None):
                        if part is not None and str(part.device) != device:
                            patch.move(part, device)

        patch.at_end(move)


def _modules_among(objects: Mapping[Key, Any]) -> dict[Key, Any]:
    module = sys.modules["torch"].nn.Module
    return {key: obj for key, obj in objects.items() if isinstance(key, int) and issubclass(type(obj), module)}


def _on_gpu(record: Record) -> bool:
    return bool(record.traits & Trait.GPU)


def _placed(record: Record, on_gpu: bool) -> Record:
    return msgspec.structs.replace(record, traits=record.traits & ~Trait.GPU | Trait.GPU * on_gpu)

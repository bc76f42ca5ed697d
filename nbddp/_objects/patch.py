"""Applies the other side's records to this side: makes the new objects, and patches the known ones in place.

Runs on both sides. Either all of a patch happens or none: each step can be undone, except writes to large buffers,
which cannot fail and come last. In the notebook, an object that cannot be made costs only itself, and becomes a
stand-in.
"""

from __future__ import annotations

import argparse
import functools
import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbddp import _host
from nbddp._objects import dispatch
from nbddp._objects.buffers import blobs, devices, mappings
from nbddp._objects.encoder import SUPPRESS
from nbddp._objects.kinds.base import Handler
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.relink import relink
from nbddp._objects.scan import Scan
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Table
from nbddp._protocol.records import Blob, Key, Kind, Record, Trait

_log = logging.getLogger(__name__)

_CODE = (Kind.CLASS, Kind.FUNCTION)
_CONTAINERS = {Kind.LIST: list, Kind.DICT: dict, Kind.SET: set}


class PatchError(Exception):
    """A record could not be applied; its cause says why."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Patch:
    def __init__(
        self,
        table: Table,
        changed: dict[Key, Record],
        reader: blobs.Reader,
        lookup: Callable[[Key], Record] | None = None,
        all_ranks: Callable[[Key], list[Record]] | None = None,
    ) -> None:
        """`lookup` gives the records of objects that the table lacks, and `all_ranks` each rank's record."""
        self.table, self.blobs = table, reader
        self.records = dict(changed)
        self.objects: dict[Key, Any] = {}
        #: In the notebook: what could not be patched, and why.
        self.failures: dict[Key, Exception] = {}
        self._lookup, self._all_ranks = lookup, all_ranks
        self._parents: dict[Key, Key] = {}
        self._devices: dict[int, str] = {}  # by id(record)
        self._moves: dict[int, tuple[Any, str]] = {}  # by id(storage)
        self._replaced: dict[Key, Any] = {}  # the old objects
        # For this patch alone, as a cache keeps its classes alive.
        self._handler_of_class: Callable[[type], Handler] = functools.cache(dispatch.for_class)
        self._undo: list[Callable[[], object]] = []
        # What `finish` does, in this order.
        self._writes: list[Callable[[], object]] = []
        self._after_moves: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []
        self._key: Key = ""

    def prepare(self) -> None:
        """The part that may fail or be interrupted. If it raises, everything is as it was."""
        try:
            with collector_paused():
                roots = [key for key in self.records if isinstance(key, str) or key in self.table.entries]
                order = self._order([*roots, *self.records], names=True)
                self._note_devices(order)
                # Unpickling an instance may run its class's methods, which may use modules and constants by name.
                simple = [key for key in order if isinstance(key, str) and not self.records[key].refs]
                code = self._order([key for key in order if self.records[key].kind in _CODE], names=False)
                for self._key in dict.fromkeys([*simple, *code, *order]):
                    self._apply_or_excuse(self._key, self.records[self._key])
        except BaseException:
            if not self._roll_back(0):
                _host.current.notice(
                    "an update of variables was cut short, and an object could not be put back as it was. It may be "
                    "partly updated: make it again if it misbehaves."
                )
            self._let_go()
            raise

    def finish(self, epoch: int | None) -> None:
        """The part that must not be interrupted. With no `epoch`, the table is a throwaway."""
        with collector_paused():
            for action in self._writes:
                action()
            for key, obj in self.objects.items():
                self.table.put(key, Entry(obj, self.records[key]))
            self._settle()
            for action in (*self._after_moves, *self._last):
                action()
            if epoch is not None:
                self._rebase(epoch)
        self._let_go()

    def _let_go(self) -> None:
        """These refer back to the patch, and the cycle would keep its objects and segments alive."""
        for actions in (self._undo, self._writes, self._after_moves, self._last):
            actions.clear()

    # What handlers ask: see `Patching`.

    def overwrite(self, blob: Blob, address: int) -> None:
        if blob.size > mappings.MAP_FROM:
            self.at_end(lambda: self.blobs.overwrite(blob, address))
        elif blob.size:
            view = mappings.at(address, blob.size)
            self._undo.append(functools.partial(view.__setitem__, slice(None), bytes(view)))
            self.blobs.overwrite(blob, address)

    def at_end(self, action: Callable[[], object], last: bool = False) -> None:
        (self._last if last else self._writes).append(action)

    def device_for(self, storage: Record) -> str:
        return self._devices.get(id(storage)) or (devices.own() if storage.traits & Trait.GPU else "cpu")

    def move(self, tensor: Any, device: str, then: Callable[[], object] | None = None) -> None:
        self._moves[id(tensor.untyped_storage())] = (tensor.untyped_storage(), device)
        if then:
            self._after_moves.append(then)

    def variants(self, record: Record) -> Iterator[tuple[Record, Any]]:
        for variant in self._all_ranks(self._key) if self._all_ranks else [record]:
            if variant.kind is record.kind:
                yield variant, self._load(variant, state=True, resolve=lambda key: None)

    # The steps.

    def _needs(self, key: Key, names: bool) -> Iterator[Key]:
        """What should be patched before `key`. It fetches the records of the objects that this side lacks."""
        entries = self.table.entries
        record = self.records.get(key) or entries[key].record
        if record is None:
            return
        for ref in record.refs[:1] if self._unwraps(key) else record.refs:
            entry = entries.get(ref)
            unknown = isinstance(ref, int) and entry is None and ref not in self.records
            if unknown and self._lookup and key in self.records:
                self.records[ref] = self._lookup(ref)
            if ref in self.records and (names or isinstance(ref, int)):
                self._parents.setdefault(ref, key)
                yield ref
            elif names and entry and entry.record and entry.record.kind in (*_CODE, Kind.NAME, Kind.CELL):
                yield ref  # code that is here already may use a name that is only now arriving

    def _order(self, roots: Iterable[Key], names: bool) -> list[Key]:
        """Children before parents, as far as cycles allow."""
        order: list[Key] = []
        seen: set[Key] = set()
        stack: list[tuple[Key | None, Iterator[Key]]] = [(None, iter(roots))]
        while stack:
            key, children = stack[-1]
            child = next((child for child in children if child not in seen), None)
            if child is not None:
                seen.add(child)
                stack.append((child, self._needs(child, names)))
                continue
            stack.pop()
            if key is not None and key in self.records:
                order.append(key)
        return order

    def _unwraps(self, key: Key) -> bool:
        """Whether it is a wrapper that the ranks made, in whose place the notebook gets what it wraps."""
        return self.table.in_notebook and key not in self.table.entries and self.records[key].kind is Kind.WRAPPER

    def _note_devices(self, keys: list[Key]) -> None:
        """A tensor keeps its device here, even if it has been given a new storage."""
        for key in keys:
            record, entry = self.records[key], self.table.entries.get(key)
            if record.kind is not Kind.TENSOR or (storage := self.records.get(record.refs[record.shell[2]])) is None:
                continue
            known = entry and entry.record and entry.record.kind is Kind.TENSOR
            if entry and known and (self.table.in_notebook or entry.obj.device.type != "cpu"):
                self._devices[id(storage)] = str(entry.obj.device)
            elif record.traits & Trait.GPU:
                self._devices.setdefault(id(storage), devices.own())

    def _apply_or_excuse(self, key: Key, record: Record) -> None:
        mark = len(self._undo)
        try:
            self._apply(key, record)
        except Exception as error:  # unpickling runs the user's code
            _log.debug("cannot patch a part of %s: %s", self.name_of(key), type(error).__name__)
            if isinstance(key, str) and ":" in key and isinstance(error, ImportError):
                return  # no code here can see that module either
            if not self.table.in_notebook:
                raise PatchError(self.name_of(key)) from error
            self._roll_back(mark)
            why = f"could not be brought to the notebook ({type(error).__name__}: {error}). %%ddp cells can use it."
            if isinstance(key, str):
                self._bind(key, Remote(f"`{key}` {why}"))
            elif key in self.table.entries and not isinstance(self.table.entries[key].obj, Remote):
                self.failures[key], self.objects[key] = error, self.table.entries[key].obj
                self._replaced.pop(key, None)
            else:
                self.objects[key] = Remote(f"`{self.name_of(key)}`, or a part of it, {why}")

    def name_of(self, key: Key) -> str:
        for _ in self._parents:  # no more steps than that, should they form a cycle
            if isinstance(key, int):
                key = self._parents.get(key, key)
        return key.lstrip("@") if isinstance(key, str) else "a value"

    def _apply(self, key: Key, record: Record) -> None:
        if isinstance(key, str):
            self._bind(key, self._value_of_name(record))
            return
        if self._unwraps(key):
            return
        obj, entry = self._resolve(key), self.table.entries.get(key)
        if record.kind is Kind.OPAQUE:
            return
        handler, state = self._handler(obj, record), self._load(record, state=True)
        old = None
        if entry and entry.obj is obj:
            old = handler.state_of(obj)
            only_bytes = record.kind is Kind.STORAGE or (record.kind is Kind.ARRAY and old[1] is None)
            if not only_bytes:  # `overwrite` undoes those itself
                self._undo.append(lambda: handler.fill(obj, old, record, self, handler.state_of(obj)))
        handler.fill(obj, state, record, self, old)
        if entry and entry.obj is not obj and not isinstance(entry.obj, Remote) and record.kind is Kind.OBJECT:
            self.at_end(lambda: self._adopt(key, handler, entry.obj, obj))

    def _value_of_name(self, record: Record) -> Any:
        if record.kind is Kind.OPAQUE:
            return self._stand_in(record)
        return UNBOUND if record.kind is Kind.ABSENT else self._load(record, state=True)

    def _adopt(self, key: Key, handler: Handler, old: Any, fresh: Any) -> None:
        """Keep the old object after all if it can take the new one's contents, so that every alias follows."""
        if handler.adopt(old, fresh):
            self.objects[key], self._replaced[key] = old, fresh

    def _handler(self, obj: Any, record: Record) -> Handler:
        if record.kind is Kind.OBJECT and (handler := self._handler_of_class(type(obj))).takes_objects:
            return handler
        return dispatch.for_kind(record.kind)

    def _resolve(self, key: Key) -> Any:
        if key in self.objects:
            return self.objects[key]
        entry, record = self.table.entries.get(key), self.records.get(key)
        if record is None:
            return self.table.entries[key].obj
        if self._unwraps(key):
            return self._resolve(record.refs[0])
        if entry and self._can_keep(entry, record):
            obj = entry.obj
        elif record.kind is Kind.OPAQUE:
            obj = self._stand_in(record)
        else:
            obj = dispatch.for_kind(record.kind).create(self._load(record, state=False), record, self)
        if entry and entry.obj is not obj:
            self._replaced[key] = entry.obj
        self.objects[key] = obj
        return obj

    def _can_keep(self, entry: Entry, new: Record) -> bool:
        """Whether the object that is here can be filled in place, so that no new one is made."""
        old, obj = entry.record, entry.obj
        if new.kind is Kind.OPAQUE or old is None or isinstance(obj, Remote):
            return new.kind is Kind.OPAQUE
        if new.kind in _CONTAINERS or new.kind is Kind.BULK:
            return type(obj) is (_CONTAINERS.get(new.kind) or self._load(new, state=False))
        if {old.kind, new.kind} == {Kind.TENSOR, Kind.SHARD} or old.kind is new.kind is Kind.WRAPPER:
            return True
        if new.traits & Trait.FIXED or any(ref in self._replaced for ref in new.refs[: new.shell[2]]):
            return False
        return new.same_shell(old) or self._changes_class(obj, new)

    def _changes_class(self, obj: Any, new: Record) -> bool:
        """An instance whose class was swapped, as `parametrize` does, stays the same object."""
        if new.kind is Kind.OBJECT and new.traits & Trait.TRAINABLE:
            make, args = self._load(new, state=False)
            if make.__name__ == "__newobj__" and len(args) == 1:
                self._undo.append(functools.partial(setattr, obj, "__class__", type(obj)))
                obj.__class__ = args[0]
                return True
        return False

    def _load(self, record: Record, state: bool, resolve: Callable[[Key], Any] | None = None) -> Any:
        if not state and not record.shell[1]:
            return None
        file = io.BytesIO(record.data or self.blobs.private(record.blobs[-1]))
        file.seek(record.shell[1] if state else 0)
        unpickler = _Unpickler(file)
        unpickler.record, unpickler.resolve, unpickler.blobs = record, resolve or self._resolve, self.blobs
        return unpickler.load()

    def _bind(self, name: str, value: Any) -> None:
        namespace = self.table.namespace
        self._undo.append(functools.partial(namespace.set, name, namespace.get(name)))
        namespace.set(name, value)
        self.objects[name] = value

    def _stand_in(self, record: Record) -> Remote:
        path, type_name, reason = pickle.loads(record.data)
        if not type_name:
            return Remote(reason)
        what = f"`{path}` ({type_name}) cannot be pickled ({reason})"
        if self.table.in_notebook:
            return Remote(f"{what}, so it stayed on the ranks. Use it in a %%ddp cell.")
        if record.traits & Trait.OF_RANKS:
            return Remote(
                f"{what}, so it was lost when the ranks restarted, or was made on another rank. Make it again."
            )
        return Remote(f"{what}, so it stayed in the notebook. Make it inside the %%ddp cell.")

    def _roll_back(self, mark: int) -> bool:
        """Returns whether every step since `mark` could be undone."""
        undone = True
        while len(self._undo) > mark:
            try:
                self._undo.pop()()
            except Exception:  # go on: the other objects can still be put right
                _log.debug("a step of a patch cannot be undone", exc_info=True)
                undone = False
        return undone

    def _settle(self) -> None:
        """Put replacements where the old objects were, and tensors on their devices."""
        self._swap([(old, self.objects[key]) for key, old in self._replaced.items()])
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized() and self.objects:
            from nbddp._objects.kinds.models import follow_parameters, optimizers_in

            for optimizer in optimizers_in(self.table):  # its own record is the same, whatever happens to its state
                follow_parameters(optimizer, self)
            self._swap([])

    def _swap(self, swaps: list[tuple[Any, Any]]) -> None:
        for storage, device in self._moves.values():
            moved = devices.as_bytes(storage).to(device).untyped_storage()
            swaps.append((storage, moved))
            if key := self.table.keys.get(id(storage)):
                self.table.put(key, Entry(moved, self.table.entries[key].record))
                self.objects.setdefault(key, moved)
        self._moves.clear()
        if swaps:
            self._replaced.clear()
            relink(swaps, self.table)

    def _rebase(self, epoch: int) -> None:
        """Encode the patched objects as they now are here, which may not be quite as the sender had them."""
        entries = self.table.entries
        scan = Scan(self.table, epoch)
        again = set()
        for key in self.objects:
            record, obj = entries[key].record, entries[key].obj
            on_host = record and record.kind is Kind.STORAGE and obj.device.type == "cpu" and not record.traits
            if record and (on_host or record.kind in (Kind.BULK, Kind.OPAQUE, Kind.ARRAY)):
                continue  # these are as sent, and too large to hash again for nothing
            again.add(key)
        scan.visit(sorted(again, key=str), avoid=_Known(self.table, again))
        for key, record in scan.records.items():
            self.table.put(key, Entry(scan.objects[key], record, private=key not in again))


class _Known:
    """Every name, and every object in the table, but for some."""

    def __init__(self, table: Table, but: set[Key]) -> None:
        self._entries, self._but = table.entries, but

    def __contains__(self, key: object) -> bool:
        return key not in self._but and (isinstance(key, str) or key in self._entries)


class _Unpickler(pickle.Unpickler):
    record: Record
    resolve: Callable[[Key], Any]
    blobs: blobs.Reader

    def persistent_load(self, pid: int) -> Any:
        if pid is SUPPRESS:
            return argparse.SUPPRESS
        return self.resolve(self.record.refs[pid]) if pid >= 0 else self.blobs.private(self.record.blobs[-pid - 1])

"""Applies the other side's records to this side: makes the new objects, and patches the known ones in place.

Runs on both sides. Either all of a patch happens or none: each step can be undone, except writes to large buffers,
which cannot fail and come last. An object that cannot be made costs only itself, and becomes a stand-in, unless a cell
on a rank is sure to read it.
"""

from __future__ import annotations

import argparse
import functools
import io
import logging
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nbddp import _host
from nbddp._objects import dispatch
from nbddp._objects.buffers import blobs, devices, mappings
from nbddp._objects.encoder import SUPPRESS
from nbddp._objects.kinds.base import Handler
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.patch import checks
from nbddp._objects.patch.steps import Plan
from nbddp._objects.relink import relink
from nbddp._objects.scan import Scan
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Table
from nbddp._protocol.records import Blob, Key, Kind, Record, Trait

_log = logging.getLogger(__name__)

_CONTAINERS = {Kind.LIST: list, Kind.DICT: dict, Kind.SET: set}
_REPLACED = (
    "could not be changed in place, so it was replaced. Variables, containers and attributes have the new object, but "
    "other aliases of it, such as views and iterators, no longer follow."
)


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
        say: Callable[[str], None] | None = None,
        needed: Collection[str] | None = None,
    ) -> None:
        """`lookup` gives the records of objects that the table lacks, and `all_ranks` each rank's record.

        On a rank, `needed` has the names that the cell is sure to read. None means all.
        """
        self.table, self.blobs = table, reader
        self.records = dict(changed)
        self.objects: dict[Key, Any] = {}
        #: What could not be patched, and why.
        self.failures: dict[Key, Exception] = {}
        self._plan = Plan(table, self.records, lookup)
        self.name_of: Callable[[Key], str] = self._plan.name_of
        self._all_ranks, self._needed = all_ranks, needed
        self._devices: dict[int, str] = {}  # by id(record)
        self._moves: dict[int, tuple[Any, str]] = {}  # by id(storage)
        self._replaced: dict[Key, Any] = {}  # the old objects
        #: Objects that may yet be kept or replaced: by key, the old one and the new one, if that has been made.
        self._rivals: dict[Key, tuple[Handler, Any, Any]] = {}
        self._say = say or _host.current.notice
        # For this patch alone, as a cache keeps its classes alive.
        self._handler_of_class: Callable[[type], Handler] = functools.cache(dispatch.for_class)
        self._undo: list[Callable[[], object]] = []
        # What `finish` does, in this order.
        self._writes: list[Callable[[], object]] = []
        self._after_moves: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []
        self._key: Key = ""
        #: Blobs for a GPU: for new storages, while those are being made; and for old ones, until the end.
        self._new_uploads: list[tuple[Blob, Any]] | None = None
        self._last_uploads: list[tuple[Blob, Any]] = []

    def prepare(self) -> None:
        """The part that may fail or be interrupted. If it raises, everything is as it was."""
        try:
            with collector_paused():
                steps = self._plan.steps()
                self._note_devices(steps)
                first = {key: None for key in steps if self.records[key].kind is Kind.STORAGE}
                first = {key: None for key in first if not self.records[key].refs}
                self._new_uploads = []
                for self._key in first:
                    self._apply_or_excuse(self._key, self.records[self._key])
                uploads, self._new_uploads = self._new_uploads, None
                self._upload(uploads)
                for self._key in (key for key in steps if key not in first):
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
        self._undo.clear()
        with collector_paused():
            self._upload(self._last_uploads)
            for action in self._writes:
                action()
            for key, obj in self.objects.items():
                self.table.put(key, Entry(obj, self.records[key]))
                self.table.copiers.pop(key, None)
            while self._rivals:
                self._choose(next(iter(self._rivals)))
            self._settle()
            for action in (*self._after_moves, *self._last):
                action()
            if epoch is not None:
                self._rebase(epoch)
        self._let_go()

    def _let_go(self) -> None:
        """These refer back to the patch, and the cycle would keep its objects and segments alive."""
        for actions in (self._undo, self._rivals, self._writes, self._after_moves, self._last):
            actions.clear()

    # What handlers ask: see `Patching`.

    def overwrite(self, blob: Blob, address: int) -> None:
        if blob.size > mappings.MAP_FROM:
            self.at_end(lambda: self.blobs.overwrite(blob, address))
        elif blob.size:
            view = mappings.glimpse(address, blob.size)
            self._undo.append(functools.partial(view.__setitem__, slice(None), bytes(view)))
            self.blobs.overwrite(blob, address)

    def upload(self, blob: Blob, storage: Any, is_new: bool) -> None:
        if (later := self._new_uploads if is_new else self._last_uploads) is None:
            self._upload([(blob, storage)])
        else:
            later.append((blob, storage))

    def _upload(self, pairs: list[tuple[Blob, Any]]) -> None:
        if pairs:
            devices.upload(pairs, self.blobs)
        pairs.clear()

    def at_end(self, action: Callable[[], object], last: bool = False) -> None:
        (self._last if last else self._writes).append(action)

    def tell(self, what: str, key: Key | None = None) -> None:
        about = key or self._key
        self.at_end(lambda: self._say(f"`{self.name_of(about)}`, or a part of it, {what}"), last=True)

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
            if not self.table.in_notebook and key in self._sure_to_be_read:
                raise PatchError(self.name_of(key)) from error
            self._roll_back(mark)
            self._excuse(key, error)

    @functools.cached_property
    def _sure_to_be_read(self) -> Collection[Key]:
        return self.records if self._needed is None else self._plan.reach(self._needed, names=True)

    def _excuse(self, key: Key, error: Exception) -> None:
        """Put a stand-in in its place. Only the notebook keeps an earlier value, as it can give a notice of that."""
        entry, in_notebook = self.table.entries.get(key), self.table.in_notebook
        cause = f"({type(error).__name__}: {error})"
        why = f"could not be brought to the notebook {cause}. %%ddp cells can use it."
        if not in_notebook:
            why = f"could not be rebuilt on the ranks {cause}."
            self.failures[key] = error
        self._rivals.pop(key, None)
        if isinstance(key, str):
            self._bind(key, Remote(f"`{self.name_of(key)}` {why}"))
        elif in_notebook and entry and not isinstance(entry.obj, Remote):
            self.failures[key], self.objects[key] = error, entry.obj
            self._replaced.pop(key, None)
        else:
            self.objects[key] = Remote(f"`{self.name_of(key)}`, or a part of it, {why}")
            if entry and self.records[key].kind is not Kind.STORAGE:  # its tensors are replaced instead
                self._replaced[key] = entry.obj

    def _apply(self, key: Key, record: Record) -> None:
        if isinstance(key, str):
            self._bind(key, self._value_of_name(record))
            return
        if self._plan.unwraps(key) or self._overwrites_storage(key, record):
            return
        if (
            record.kind is Kind.WRAPPER
            and self.failures
            and self.failures.keys() & self._plan.reach([key], names=False)
        ):
            raise ValueError("a part of the model could not be rebuilt")  # wrapping comes last, and must not fail
        obj, entry = self._resolve(key), self.table.entries.get(key)
        if record.kind is Kind.OPAQUE:
            return
        handler, state = self._handler(obj, record), self._load(record, state=True)
        old = None
        if entry and entry.obj is obj:
            old = handler.state_of(obj)
            only_bytes = record.kind is Kind.STORAGE or (record.kind is Kind.ARRAY and old[1:] == (None, None))
            if not only_bytes:  # `overwrite` undoes those itself
                self._undo.append(lambda: handler.fill(obj, old, record, self, handler.state_of(obj)))
        distrusted = old is not None and handler.distrusts(obj)
        try:
            handler.fill(obj, state, record, self, old)
        except Exception:  # its `__setstate__` may be only for a new object
            if not distrusted:
                raise
            self._rivals[key] = (handler, obj, self._make_again(handler, record))
            return
        if distrusted:
            self._rivals[key] = (handler, obj, None)
        elif entry and entry.obj is not obj and not isinstance(entry.obj, Remote) and record.kind is Kind.OBJECT:
            self._rivals[key] = (handler, entry.obj, obj)

    def _overwrites_storage(self, key: Key, record: Record) -> bool:
        """Most of what a training step changes, and so worth a short way."""
        entry = self.table.entries.get(key)
        if record.kind is not Kind.STORAGE or not (entry and entry.record and record.blobs and entry.record.blobs):
            return False
        if entry.record.data != record.data or record.traits & Trait.SHARED_MEMORY or isinstance(entry.obj, Remote):
            return False
        self.objects[key] = entry.obj
        dispatch.for_kind(Kind.STORAGE).fill(entry.obj, False, record, self, ())
        return True

    def _make_again(self, handler: Handler, record: Record) -> Any:
        fresh = dispatch.for_kind(record.kind).create(self._load(record, state=False), record, self)
        handler.fill(fresh, self._load(record, state=True), record, self, None)
        return fresh

    def _value_of_name(self, record: Record) -> Any:
        if record.kind is Kind.OPAQUE:
            return self._stand_in(record)
        return UNBOUND if record.kind is Kind.ABSENT else self._load(record, state=True)

    def _choose(self, key: Key) -> None:
        """Keep the old object if it is, or can be made, what a new one would be, so that every alias follows."""
        (handler, old, fresh), record = self._rivals.pop(key), self.records[key]
        filled = fresh is None
        if filled:
            if record.same(checks.form(self.table, key, old, old)[key]):
                return
            try:
                self._key, fresh = key, self._make_again(handler, record)
            except Exception:  # then there is nothing better to put in its place
                _log.debug("a patched %s cannot be checked", type(old).__name__, exc_info=True)
                return
        if checks.made_like(self.table, key, handler, old, fresh, filled):
            self.objects[key] = old
            # Looking for its holders takes a tenth of a second, and most often `fresh` and the argument are all.
            if key in self._replaced or sys.getrefcount(fresh) > 2 or hasattr(type(fresh), "__del__"):
                self._replaced[key] = fresh
        else:
            if key not in self._replaced:
                self.tell(_REPLACED, key)
            self.objects[key], self._replaced[key] = fresh, old
        self.table.put(key, Entry(self.objects[key], record))

    def _handler(self, obj: Any, record: Record) -> Handler:
        if record.kind is Kind.OBJECT and (handler := self._handler_of_class(type(obj)).refined(obj)).takes_objects:
            return handler
        return dispatch.for_kind(record.kind)

    def _resolve(self, key: Key) -> Any:
        if key in self.objects:
            return self.objects[key]
        entry, record = self.table.entries.get(key), self.records.get(key)
        if record is None:
            return self.table.entries[key].obj
        if self._plan.unwraps(key):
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
            retired = {id(old): key for key, old in self._replaced.items() if not isinstance(old, Remote)}
            self._replaced.clear()
            for stuck in relink(swaps, self.table) & retired.keys():
                if self.records[retired[stuck]].kind is Kind.OBJECT:
                    self.tell(_REPLACED, retired[stuck])
            for old, new in swaps:
                if id(old) in retired and self.records[retired[id(old)]].kind is Kind.OBJECT:
                    checks.put_off_finalizer(old, new)

    def _rebase(self, epoch: int) -> None:
        """Encode the patched objects as they now are here, which may not be quite as the sender had them."""
        entries = self.table.entries
        scan = Scan(self.table, epoch)
        again = set()
        for key in self.objects:
            record, obj = entries[key].record, entries[key].obj
            on_host = record and record.kind is Kind.STORAGE and not record.traits and _is_private(obj)
            plain_array = record and record.kind is Kind.ARRAY and not type(obj).__dictoffset__
            if record and (on_host or plain_array or record.kind in (Kind.BULK, Kind.OPAQUE)):
                continue  # these are as sent, and too large to hash again for nothing
            again.add(key)
        scan.visit(sorted(again, key=str), avoid=checks.Known(self.table, again))
        for key, record in scan.records.items():
            self.table.put(key, Entry(scan.objects[key], record, private=key not in again))
        for key in again if len(scan.records) > len(again) else ():
            sent, kept = self.records[key], scan.records[key].refs
            if sent.kind is Kind.OBJECT and not sent.blobs and self.table.private_among(kept):
                self.table.copiers[key] = (sent, set(sent.refs).difference(kept))


def _is_private(storage: Any) -> bool:
    return isinstance(storage, Remote) or (storage.device.type == "cpu" and not storage.is_shared())


class _Unpickler(pickle.Unpickler):
    record: Record
    resolve: Callable[[Key], Any]
    blobs: blobs.Reader

    def persistent_load(self, pid: int) -> Any:
        if pid is SUPPRESS:
            return argparse.SUPPRESS
        return self.resolve(self.record.refs[pid]) if pid >= 0 else self.blobs.private(self.record.blobs[-pid - 1])

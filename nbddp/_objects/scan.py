"""Finds what has changed on this side: encodes everything that some names reach, and compares it with the table.

Runs on both sides. A scan changes nothing until `commit`, so it can be interrupted or refused at no cost. It never
recurses, so the depth of the data does not matter.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import importlib
import linecache
import logging
import pickle
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import xxhash

from nbddp._compat.pytorch import modules
from nbddp._errors import NbddpError
from nbddp._objects import dispatch, values
from nbddp._objects.buffers import blobs, devices, mappings
from nbddp._objects.encoder import Encoder
from nbddp._objects.kinds.base import Form, Handler, Parts, indexed
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.names import Names
from nbddp._objects.origins import is_library_file
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Table
from nbddp._protocol.messages import printable
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._resources import free_memory, in_words

_log = logging.getLogger(__name__)

_CHECK_ROOM_FROM = 64 << 20
_OPAQUE = Kind.OPAQUE  # finding a member of an enum takes as long as a call


class TooLarge(NbddpError):
    pass


class Scan:
    def __init__(
        self, table: Table, epoch: int, skip: Collection[Key] = (), per_rank: Collection[Key] = (), trial: bool = False
    ) -> None:
        """`epoch` makes new keys unique. Keys in `skip` count as unchanged; those in `per_rank` differ by rank.

        Nothing of a `trial` is ever sent.
        """
        self._trial = trial
        self.table, self._epoch, self._skip, self._per_rank = table, epoch, skip, per_rank
        self.records: dict[Key, Record] = {}
        self.objects: dict[Key, Any] = {}
        #: The objects that could not be pickled, with the reason.
        self.failures: dict[Key, str] = {}
        #: What the code that was reached does.
        self.code = Names()
        #: An object that was opaque before was reached, and may have changed anything.
        self.blind = False
        #: The key being encoded.
        self.current: Key | None = None
        self.unopened: dict[int, Any] = {}
        self._new_keys: dict[int, int] = {}  # by id(obj)
        self._origins: dict[Key, Key] = {}  # the first parent that each object was met in
        self.seen: set[Key] = set()
        self._handlers: dict[type, Handler] = {}
        self._answers: dict[object, bool] = {}
        self._forms: dict[object, Record] = {}
        self._fingerprinted: dict[int, blobs.Source] = {}  # by id(storage)
        self._labels: dict[int, str] | None = None
        self._arrays: list[tuple[int, int, Any]] | None = None
        self._borrowed: list[Key] = []
        self._reserved = 0
        this = weakref.proxy(self)  # a cycle would keep every object that was met alive until the next collection
        self._encoder = Encoder(table.keys, lambda obj, position: this._key_for(obj, position))
        self.sources = self._encoder.sources

    def visit(
        self,
        roots: Iterable[Key],
        avoid: Container[Key] = (),
        only: Container[Key] | None = None,
        also_former: bool = False,
    ) -> set[Key]:
        """Encode what `roots` reach, and return the keys in `avoid` that were met but not entered.

        With `also_former`, what they reached at the last commit is encoded too, though nothing refers to it now.
        """
        avoided: set[Key] = set()
        borrowed: list[Key] = []  # storages over someone else's memory wait until every array has been found
        on_gpu: list[Key] = []  # and those on a GPU until they can be read at once
        queue, seen, objects, entries = deque(roots), self.seen, self.objects, self.table.entries
        storage = getattr(sys.modules.get("torch"), "UntypedStorage", None)
        with collector_paused():
            while queue or borrowed:
                if not queue:
                    entry = entries.get(key := borrowed.pop())
                elif (key := queue.popleft()) in seen:
                    continue
                elif key in avoid or (only is not None and key not in only):
                    avoided.add(key)
                    continue
                else:
                    seen.add(key)
                    entry = entries.get(key)
                    if type(key) is str:
                        objects[key] = self.table.namespace.get(key)
                    elif entry:
                        objects[key] = entry.obj
                    if key in self._skip or key not in objects:
                        continue
                    if type(obj := objects[key]) is storage and type(key) is int:
                        if obj.device.index is not None:  # its `type` is slow to ask for
                            on_gpu.append(key)
                            continue
                        if not obj.resizable():
                            borrowed.append(key)
                            self._borrowed.append(key)
                            continue
                record = self.records[key] = self._encode(key, entry)
                queue += record.refs
                if also_former and entry and entry.record and entry.record.refs != record.refs:
                    queue += entry.record.refs
            if on_gpu:
                self._encode_together(on_gpu)
        for key in self._borrowed:  # one of an earlier visit, whose array has turned up in this one
            if self.records[key].blobs and self.array_around(self.objects[key].data_ptr(), self.objects[key].nbytes()):
                self.records[key] = self._encode(key, self.table.entries.get(key))
        return avoided

    def _encode_together(self, keys: list[Key]) -> None:
        storages = [self.objects[key] for key in keys]
        with contextlib.suppress(Exception):  # each is then tried alone, and has its own reason
            self._fingerprinted = dict(zip(map(id, storages), devices.gpu_sources(storages), strict=True))
        for key in keys:
            self.records[key] = self._encode(key, self.table.entries.get(key))

    def _encode(self, key: Key, entry: Entry | None) -> Record:
        obj, old = self.objects[key], entry.record if entry else None
        if old and old.kind is _OPAQUE and isinstance(key, int) and not self.table.in_notebook:
            self.blind |= not isinstance(obj, Remote)
            return old
        if type(obj) is Remote and (isinstance(key, int) or (old and old.kind is _OPAQUE)):
            return old or self.opaque(key, repr(obj)[1:-1])
        if obj is UNBOUND:
            return ABSENT
        self.current, self._labels = key, None
        try:
            if type(key) is str:
                return self._encoder.encode(Parts(Kind.NAME, None, obj))
            handler = self._handler_of(obj)
            form = handler.form(obj, self)
            if form and (like := self._forms.get(form[0])):
                if like.blobs:
                    return self._encoder.with_content(like, handler.content(obj, self))
                return self._with_children(like, form[1])
            values.check_can_travel(obj, self.table.in_notebook)
            record = self._encoder.encode(handler.describe(obj, self))
            is_all_in_form = not record.blobs or record.kind is Kind.STORAGE
            if form and is_all_in_form and self._agrees(form, record, handler.form(obj, self)):
                self._forms[form[0]] = record
            if record.kind is Kind.ARRAY or record.kind is Kind.VIEW:
                self._arrays = None
            return record
        except TooLarge:
            raise
        except RecursionError:
            self.failures[key] = "it is nested too deeply"
        except Exception as error:  # pickling runs the user's code; the opaque record carries the reason
            self.failures[key] = printable(str(error) or type(error).__name__)
        finally:
            self.current = None
        return self.opaque(key, self.failures[key])

    def _with_children(self, like: Record, children: Sequence[Any]) -> Record:
        refs = [*like.refs[: like.shell[2]]]
        for child in children:
            refs.append(self._key_for(child, len(refs)))
        return Record(like.kind, like.data, tuple(refs), (), like.digest, like.traits, like.shell)

    def _handler_of(self, obj: Any) -> Handler:
        return self._handlers.get(type(obj)) or dispatch.for_object(obj, self._handlers)

    def _agrees(self, form: Form, record: Record, afterwards: Form | None) -> bool:
        """Whether the record can stand for others of its form. A thread may have changed the object meanwhile."""
        keys = tuple(self.table.keys.get(id(child)) or self._new_keys.get(id(child)) for child in form[1])
        return keys == record.refs[record.shell[2] :] and afterwards is not None and afterwards[0] == form[0]

    def opaque(self, key: Key, reason: str) -> Record:
        type_name = type(self.objects[key]).__name__
        data = pickle.dumps((self.path(key), type_name, reason))
        traits = 0 if self.table.in_notebook else Trait.OF_RANKS
        return Record(Kind.OPAQUE, data, digest=xxhash.xxh3_128_digest(type_name.encode()), traits=traits)

    def _key_for(self, obj: Any, position: int) -> int:
        """A new object's key comes from its path, so that ranks which did the same thing agree on it."""
        assert self.current is not None
        key = self.table.keys.get(id(obj)) or self._new_keys.get(id(obj))
        if key is None:
            step = (self.current, self._label(self.current, obj) or position, type(obj).__name__)
            key = xxhash.xxh3_64_intdigest(ascii(step).encode(), self._epoch) >> 1
            while key in self.objects or key in self.table.entries:
                key += 1
            self._new_keys[id(obj)], self.objects[key] = key, obj
        self._origins.setdefault(key, self.current)
        return key

    def _label(self, parent: Key, child: Any) -> str:
        if self._labels is None or parent != self.current:
            obj = self.objects[parent]
            pending = [("", obj)] if isinstance(parent, str) else list(self._handler_of(obj).children(obj))
            self._labels = {}
            for label, value in pending:
                self._labels.setdefault(id(value), label)
                if isinstance(value, tuple) and len(label) < 200:
                    pending += ((label + index, member) for index, member in indexed(value))
        return self._labels.get(id(child), "")

    def path(self, key: Key) -> str:
        """How the user would write the way to an object: "settings['guard']"."""
        labels: list[str] = []
        while isinstance(key, int) and key in self._origins and len(labels) < 10_000:
            parent = self._origins[key]
            self._labels = None
            labels.append(self._label(parent, self.objects[key]))
            key = parent
        self._labels = None
        path = (key.lstrip("@").replace(":", ".") if isinstance(key, str) else "a value") + "".join(reversed(labels))
        path = modules.as_written(path).replace(".untyped_storage()", "")
        return printable(path if len(path) < 200 else f"{path[:100]} ... {path[-80:]}")

    # What handlers ask while they describe an object: see `Scanning`.

    def knows(self, obj: Any) -> bool:
        return id(obj) in self.table.keys or id(obj) in self._new_keys

    def once(self, question: Callable[[Any], bool], cls: type) -> bool:
        if (question, cls) not in self._answers:
            self._answers[question, cls] = question(cls)
        return self._answers[question, cls]

    def differs_by_rank(self, obj: Any) -> bool:
        return self.table.keys.get(id(obj)) in self._per_rank

    def note_code(self, used: Names) -> None:
        self.code.attributes |= used.attributes
        self.code.writes |= used.writes
        self.code.reads |= used.reads
        self.code.imports |= used.imports
        self.code.dynamic |= used.dynamic

    def host_memory(self, address: int, size: int, owner: Any) -> blobs.Source:
        """Data that can never be copied is refused before it is even read."""
        is_large = size >= _CHECK_ROOM_FROM and self.table.in_notebook and not self._trial
        if is_large and self.current and self.current not in self.table.entries:
            self._reserve(self.current, address, size)
        source = blobs.from_memory(address, size, owner)
        if source.file or not self.unsteady:
            return source
        entry = self.table.entries.get(self.current or 0)
        is_news = not (entry and entry.record and source.blob in entry.record.blobs)
        if is_news and (size < _CHECK_ROOM_FROM or 4 * size < free_memory()):
            return blobs.from_buffer(source.read())
        return source

    def _reserve(self, key: Key, address: int, size: int) -> None:
        if not mappings.mapping_at(address, size):
            self._reserved += size
            self.check_room(key, size, self._reserved)

    def gpu_memory(self, storage: Any) -> blobs.Source:
        return self._fingerprinted.pop(id(storage), None) or devices.gpu_sources([storage])[0]

    @functools.cached_property
    def unsteady(self) -> bool:
        others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
        stacks = (traceback.walk_stack(frame) for frame in others if not self._trial)
        return any(not is_library_file(frame.f_code.co_filename) for stack in stacks for frame, _ in stack)

    def check_room(self, key: Key, size: int, total: int) -> None:
        if total >= _CHECK_ROOM_FROM and total > (free := free_memory()):
            raise TooLarge(
                f"`{self.path(key)}` ({in_words(size)}) does not fit in memory a second time: the ranks need one copy "
                f"of {in_words(total)} in all, and {in_words(free)} is free. Nothing was sent. Keep it in a "
                "memory-mapped file (np.memmap, Arrow), which goes by reference, or load it inside the cell."
            )

    def array_around(self, address: int, size: int) -> tuple[Any, int] | None:
        if "numpy" not in sys.modules:
            return None
        if self._arrays is None:
            from nbddp._objects.kinds import arrays

            known = (*self.objects.values(), *(entry.obj for entry in self.table.entries.values()))
            owners = (a for a in known if arrays.is_plain(type(a)) and arrays.owner_of(a) is a)
            spans = ((arrays.address(a), a.nbytes, a) for a in owners if arrays.is_dense(a))
            self._arrays = sorted(spans, key=lambda span: span[:2])
        index = bisect.bisect_right(self._arrays, address, key=lambda span: span[0]) - 1
        if index < 0 or address + size > self._arrays[index][0] + self._arrays[index][1]:
            return None
        return self._arrays[index][2], address - self._arrays[index][0]

    # The outcome.

    def parents(self) -> dict[Key, list[Key]]:
        parents: dict[Key, list[Key]] = {}
        for key, record in self.records.items():
            for ref in record.refs:
                parents.setdefault(ref, []).append(key)
        return parents

    def changes(self) -> dict[Key, Record]:
        """The records that the other side needs."""
        entries = self.table.entries
        changed: dict[Key, Record] = {}
        upwards: list[Key] = []
        for key, record in self.records.items():
            entry = entries.get(key)
            if entry is None or entry.record is None:
                if record is not ABSENT:
                    changed[key] = record
            elif record.digest != entry.record.digest or record.refs != entry.record.refs:
                changed[key] = record
                # The other side will make a new object for it, and must put that where the old one is.
                if entry.private or (isinstance(key, int) and not _patchable(entry.record, record)):
                    upwards.append(key)
        # Its holders go too, so that the other side fills them with the new object.
        parents = self.parents() if upwards else {}
        while upwards:
            for parent in parents.get(upwards.pop(), ()):
                if parent not in changed:
                    changed[parent] = self.records[parent]
                    if self.records[parent].kind in (Kind.VIEW, Kind.STORAGE) or self.table.private_among([parent]):
                        upwards.append(parent)
        # The other side lacks the keys of private objects, so a record that names one brings it along.
        downwards = [record for record in changed.values() if record.refs]
        while downwards:
            for key in self.table.private_among(downwards.pop().refs):
                if key not in changed and key in self.records:
                    changed[key] = self.records[key]
                    downwards.append(changed[key])
        return changed

    def commit(self, changed: dict[Key, Record]) -> None:
        """The other side has been given `changed`: from now on, compare with it."""
        table = self.table
        for key, record in changed.items():
            old = table.entries.get(key)
            table.put(key, Entry(self.objects[key], record))
            table.copiers.pop(key, None)
            if old and old.record and old.record.refs != record.refs:
                table.drop(
                    table.private_among(ref for ref in {*old.record.refs} - {*record.refs} if ref not in changed)
                )
        for key, obj in self.objects.items():
            if isinstance(key, str) and key not in self._skip and (entry := table.entries.get(key)):
                entry.obj = obj

    def sources_of(self, changed: dict[Key, Record]) -> dict[bytes, blobs.Source]:
        return {blob.digest: self.sources[blob.digest] for record in changed.values() for blob in record.blobs}

    @property
    def modules(self) -> set[str]:
        return self._encoder.modules | self._encoder.homes | self.code.imports

    def submodules(self, attributes: set[str]) -> list[str]:
        """The imported submodules that code can reach through these attributes of the modules that were met."""
        found: list[str] = []
        attributes = attributes | self.code.attributes
        pending = sorted(self._encoder.modules)
        for package in pending:
            inside = [name for name in (f"{package}.{attribute}" for attribute in attributes) if name in sys.modules]
            found += sorted(inside)
            pending += inside
        return found


def source_texts(records: Iterable[Record]) -> dict[str, str]:
    return {file: printable("".join(linecache.getlines(file))) for file in {r.source for r in records} if file}


def import_submodules(names: Iterable[str]) -> None:
    for name in names:
        if name not in sys.modules:
            try:
                importlib.import_module(name)
            except Exception:  # the code that needs it will say what is wrong
                _log.debug("cannot import %s", name, exc_info=True)


def _patchable(old: Record, new: Record) -> bool:
    return new.same_shell(old) and not new.traits & Trait.FIXED

"""Sees plain code write to what differs by rank. A scan cannot: writing an equal value leaves no trace.

`m.n = 0` must reset every rank's `m.n`, even if rank 0's was 0 already. Only a write that was seen to happen changes
the ledger, and there are three ways to see one:

- a tensor counts the writes to it;
- `attribute_watch` sees an attribute being set, by whatever code;
- `marks` see the statements of the cell itself that write to a name, a dict, a list or an array.

Where code may have written and none of these can tell, the ranks keep their values, and `doubts` has that said.
It runs wherever the ledger is: in the kernel, or in the process of an exported script that plays the notebook.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nbddp._compat.pytorch import copying
from nbddp._objects.kinds.base import ATOMS
from nbddp._objects.table import Table
from nbddp._protocol.records import ABSENT, Key, Kind
from nbddp._rules import writes
from nbddp._rules.attributes import ATTRIBUTE, ITEM, Part
from nbddp._rules.ledger import Ledger
from nbddp._rules.observed import doubts
from nbddp._rules.observed.attribute_watch import AttributeWatch

#: Methods of Python's containers and of arrays that overwrite all that their object holds.
OVERWRITING = frozenset({"clear", "fill"})


class Observer:
    """Takes notes while plain code runs, in any thread, and changes the ledger only in `settle`."""

    def __init__(
        self, table: Table, ledger: Ledger, forget: Callable[[Collection[str]], None], say: writes.Say
    ) -> None:
        """`forget` takes names out of the ledger, so that the notebook's values are sent anew."""
        self.table, self.ledger, self.forget, self._say = table, ledger, forget, say
        self.doubts = doubts.Doubts(ledger)
        self._attributes = AttributeWatch(self.set_attribute)
        self._versions: dict[int, tuple[Any, object, int]] = {}  # by id: a tensor, its layout and its count of writes
        self._names: set[str] = set()
        self._parts: dict[Key, set[Part]] = collections.defaultdict(set)
        self._wholes: set[Key] = set()
        self._partly: set[Key] = set()
        self._aliases: set[tuple[str, Key | None]] = set()
        #: While a run is under way the ledger must stay as it is, so the notes only pile up.
        self.is_held_back = False

    @property
    def written(self) -> set[Key]:
        """The objects that the notes are of."""
        return {*self._parts, *self._wholes}

    def watch(self, keys: Iterable[Key]) -> None:
        """Until `settle`, watch those of these objects that differ by rank."""
        for key in keys:
            record, entry = self.ledger.notebook.get(key, ABSENT), self.table.entries.get(key)
            if entry and record.kind is Kind.TENSOR and self.ledger.is_apart(record.storage):
                self.watch_tensor(entry.obj)
            elif entry and record.kind is Kind.OBJECT and self.ledger.is_apart(key):
                self._attributes.add(entry.obj)

    def sees_attributes_of(self, key: Key) -> bool:
        return key in self.table.entries and self._attributes.covers(self.table.entries[key].obj)

    def settle(self) -> None:
        """Stop watching, and tell the ledger what was seen."""
        self._attributes.remove()
        for tensor, layout, version in self._versions.values():
            if copying.version_of(tensor) != version and _layout(tensor) == layout:
                self._wholes.update(filter(None, (self.key_of(tensor), self._memory_of(tensor))))
        self._versions.clear()
        if self.is_held_back:
            return
        for name in self.ledger.names_reaching(self._partly):
            self._say(f"the notebook wrote into part of `{name}`, so every rank now has all of rank 0's `{name}`.")
        for key, parts in self._parts.items():
            writes.parts_assigned(self.ledger, key, parts, self._say)
        writes.overwritten(self.ledger, self._wholes)
        self._point_out_aliases()
        # A name for an object that the ranks know keeps standing for each rank's version of it, and for its wrapper.
        known = {name for name in self._names if id(self.table.namespace.get(name)) in self.table.keys}
        self.ledger.level(known)
        if self._names - known:
            self.forget(self._names - known)
        for notes in (self._names, self._parts, self._wholes, self._partly):
            notes.clear()

    def _point_out_aliases(self) -> None:
        """After `b = a`, where `a` is another object on some rank, `b` is rank 0's on all."""
        ledger, namespace = self.ledger, self.table.namespace
        split = [name for name in ledger.names if doubts.names_other_objects(ledger, name)]
        sources = {ledger.notebook[name].refs[0]: name for name in split}
        told, self._aliases = self._aliases, set()
        for name in namespace.user_names() if sources else ():
            if (key := self.table.keys.get(id(namespace.get(name)))) not in sources:
                continue
            if key not in ledger.notebook.get(name, ABSENT).refs:
                self._aliases.add((name, key))
            if name in self._names or (name, key) in self._aliases - told:
                self._say(f"`{name}` is now rank 0's `{sources[key]}` on every rank. Some had another by that name.")

    # What the code is about to touch.

    def key_of(self, obj: Any) -> Key | None:
        """If it differs by rank. For an array or a tensor, `_memory_of` counts too."""
        key = self.table.keys.get(id(obj))
        return key if key is not None and self.ledger.is_apart(key) else None

    def concerns(self, obj: Any) -> bool:
        if type(obj) is types.ModuleType:
            return any(name.startswith(f"{obj.__name__}:") for name in self.ledger.names if self.ledger.is_apart(name))
        return (self.key_of(obj) or self._memory_of(obj)) is not None

    def watch_tensor(self, tensor: Any) -> None:
        if id(tensor) not in self._versions and (version := copying.version_of(tensor)) is not None:
            self._versions[id(tensor)] = tensor, _layout(tensor), version

    def _memory_of(self, obj: Any) -> Key | None:
        """The key of an array's or a tensor's memory, if that differs by rank."""
        if is_tensor(obj):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # a sparse one has none
                return self.key_of(obj.untyped_storage())
        elif is_array(obj):
            return self.key_of(obj) if obj.base is None else self._memory_of(obj.base) or self.key_of(obj)
        return None

    # What it has done.

    def bound(self, name: str) -> None:
        self._names.add(name)

    def set_attribute(self, owner: Any, name: str) -> None:
        if type(owner) is types.ModuleType:
            self._names |= {f"{owner.__name__}:{name}"} & self.ledger.names
        elif (key := self.key_of(owner)) and not (is_tensor(owner) or is_array(owner)):
            self._parts[key].add((ATTRIBUTE, name))

    def set_item(self, owner: Any, index: Any) -> None:
        key, slices = self.key_of(owner), index if type(index) is tuple else (index,)
        everywhere = all(part is ... or (type(part) is slice and part == slice(None)) for part in slices)
        if memory := self._memory_of(owner):
            self._wholes.update(filter(None, (key, memory)))
            if not everywhere and any(length > 1 for length in owner.shape):
                self._partly.add(memory)
        elif (key and isinstance(owner, dict) and _is_plain(index)) or (
            key and type(owner) is list and type(index) is int and index >= 0
        ):
            self._parts[key].add((ITEM, index))
        elif key and isinstance(owner, list) and everywhere:
            self._wholes.add(key)
        elif key:
            self.doubts.add(key)

    def called(self, owner: Any, method: str, arguments: Iterable[Any] = ()) -> None:
        """A method of one of Python's containers, or of an array."""
        key = self._memory_of(owner) or self.key_of(owner)
        if key and method in OVERWRITING:
            self._wholes.add(key)
        elif key and method == "update" and isinstance(owner, dict) and all(type(a) is dict for a in arguments):
            for index in (index for argument in arguments for index in argument):
                self.set_item(owner, index)
        elif key:
            self.doubts.add(key)

    def sure_writes(self, function: Any) -> set[str]:
        """The per-rank names that a function of the notebook's has assigned whenever it returns."""
        if type(function) is not types.FunctionType or function.__globals__ is not self.table.namespace.variables:
            return set()
        return set(filter(self.ledger.is_apart, doubts.Stores.of(function.__code__).sure_globals))


def is_tensor(obj: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(obj), sys.modules["torch"].Tensor)


def is_array(obj: Any) -> bool:
    return "numpy" in sys.modules and issubclass(type(obj), sys.modules["numpy"].ndarray)


def _layout(tensor: Any) -> object:
    """`unsqueeze_` and `t_` count as writes too, but change only this."""
    return tensor.shape, tensor.stride()


def _is_plain(index: Any) -> bool:
    """Whether a record has it by value."""
    return all(map(_is_plain, index)) if type(index) is tuple else type(index) in ATOMS

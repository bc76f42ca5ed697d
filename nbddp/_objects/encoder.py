"""Turns one object's parts into a record: values go in line, and every other object becomes a reference.

Runs wherever objects are scanned. Equal parts give equal bytes in any process, so digests tell what has changed.
"""

from __future__ import annotations

import argparse
import enum
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import xxhash

from nbddp._objects import dispatch, values
from nbddp._objects.buffers import blobs, mappings
from nbddp._objects.kinds import instances
from nbddp._objects.kinds.base import ATOMS, Parts, in_order
from nbddp._objects.origins import imported_as, is_importable, name_of
from nbddp._protocol.records import Key, Record

_NATIVE = ATOMS | {tuple}
_CONTAINERS = (list, dict, set, bytearray)
#: The persistent id of the one string that is compared by identity.
SUPPRESS = False
_LARGE = 64 << 10


class Encoder(pickle.Pickler):
    def __init__(self, known: dict[int, int], key_for: Callable[[Any, int], int]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.fast = True  # without the memo, equal values give equal bytes
        self._known, self._key_for = known, key_for
        self._reducers: dict[type, values.Reducer | None] = {}
        self._by_name: dict[int, Any] = {}
        self.sources: dict[bytes, blobs.Source] = {}
        #: The modules that were met, and the homes of the functions and classes that go by name.
        self.modules: set[str] = set()
        self.homes: set[str] = set()

    def with_content(self, like: Record, content: blobs.Source) -> Record:
        """The record of an object that differs from another only in its bulk bytes."""
        self.sources[content.blob.digest] = content
        digest = xxhash.xxh3_128_digest(like.data + content.blob.digest, like.kind)
        return Record(like.kind, like.data, (), (content.blob,), digest, like.traits, like.shell)

    def encode(self, parts: Parts) -> Record:
        self._refs: list[Key] = []
        self._blobs = [parts.content] if parts.content else []
        self._in_line = parts.temporaries or {}
        self._sealed = parts.sealed
        self._file.seek(0)
        self._file.truncate()
        if parts.shell is not None:
            self.dump(parts.shell)
        length, count = self._file.tell(), len(self._refs)
        shell_blobs = self._blobs[bool(parts.content) :]  # the content can be patched, so it is not of the shell
        self.dump(parts.state)
        data = self._file.getvalue()
        shell = xxhash.xxh3_64_intdigest(data[:length] + _digests(shell_blobs)) if length else 0
        if len(data) > _LARGE:
            self._blobs.append(blobs.from_buffer(data))
            data = b""
        for source in self._blobs:
            self.sources[source.blob.digest] = source
        digest = xxhash.xxh3_128_digest(data + _digests(self._blobs) if self._blobs else data, parts.kind)
        found = tuple(source.blob for source in self._blobs)
        refs = (*self._refs, *parts.names)
        return Record(parts.kind, data, refs, found, digest, parts.traits, (shell, length, count), parts.source)

    def persistent_id(self, obj: Any) -> int | None:
        """An index into the record's `refs`; if negative, it counts its blobs from -1. None keeps `obj` in line."""
        cls = type(obj)
        if cls in _NATIVE:
            return SUPPRESS if obj is argparse.SUPPRESS else None
        if id(obj) not in self._known:
            if cls is pickle.PickleBuffer:
                self._blobs.append(_from_pickle_buffer(obj))
                return -len(self._blobs)
            if self._stays_in_line(obj, cls):
                return None
        self._refs.append(self._key_for(obj, len(self._refs)))
        return len(self._refs) - 1

    def _stays_in_line(self, obj: Any, cls: type) -> bool:
        if cls in _CONTAINERS:
            return self._sealed or id(obj) in self._in_line
        if id(obj) in self._by_name:
            return True
        if cls not in self._reducers:
            self._reducers[cls] = values.reducer_for(cls)
        if cls is types.ModuleType and not imported_as(obj):
            return False
        if self._reducers[cls] and not (callable(obj) and values.global_reference(obj)):
            return True
        # No name leads to a temporary, and looking may give it a `__dict__` that would be new at every scan.
        if id(obj) not in self._in_line and (dispatch.goes_by_name(obj) or values.global_reference(obj)):
            self._by_name[id(obj)] = obj
            self.homes.add(str(getattr(obj, "__module__", "")))
            return True
        if cls is types.FunctionType or cls is types.CellType or issubclass(cls, type):
            return False
        internal = self._sealed and cls.__module__.startswith(("numpy", "pandas", "pyarrow"))
        return internal or id(obj) in self._in_line

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if id(obj) in self._by_name:
            reference = values.global_reference(obj)
            if isinstance(obj, enum.Enum) and obj._name_ in cls.__members__:  # its value may compare by identity
                return operator.getitem, (cls, obj._name_)
            if reference or isinstance(obj, enum.Enum):
                return reference or NotImplemented
            return NotImplemented if isinstance(obj, type | types.FunctionType) else name_of(obj)
        if isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        reduced = (self._reducers.get(cls) or _reduce_copy)(obj)
        if isinstance(reduced, str):
            if not is_importable(obj, reduced) and getattr(obj, "__module__", None) == "__main__":
                raise TypeError(f"it is pickled by the name {reduced!r}, which only this process knows")
            return reduced
        # What the reducer made just now has no identity to keep. Its iterators are drained, so that their items show.
        reduced = list(reduced)
        reduced[3:5] = (None if items is None else list(items) for items in reduced[3:5])
        self._in_line.update(instances.temporaries(reduced))
        if len(reduced) > 2 and type(reduced[2]) is dict:
            self._in_line[id(reduced[2])] = reduced[2]
        reduced[3:5] = (None if items is None else iter(items) for items in reduced[3:5])
        return tuple(reduced)


def _reduce_copy(obj: Any) -> Any:
    if type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None):
        from nbddp._objects.kinds import arrays

        return arrays.reduce_copy(obj)
    if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None):
        from nbddp._objects.kinds import tensors

        if tensors.is_ordinary(obj):
            return tensors.reduce_copy(obj)
    return (type(obj), (in_order(obj),)) if type(obj) is set else instances.reduce(obj)


def _from_pickle_buffer(buffer: pickle.PickleBuffer) -> blobs.Source:
    view = buffer.raw()
    if len(view) < mappings.MAP_FROM:
        return blobs.from_buffer(view)
    import numpy as np

    return blobs.from_memory(np.frombuffer(view, np.uint8).ctypes.data, len(view), view)


def _digests(sources: list[blobs.Source]) -> bytes:
    return b"".join(source.blob.digest for source in sources)

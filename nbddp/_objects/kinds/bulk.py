"""A huge list, dict or set, pickled as one blob at C speed. Runs wherever objects are scanned or patched.

Identity still holds. A member with a reference count of one is held by its container alone, so nothing could tell a
copy from it. Every other member is a *seed*: it gets a record of its own, and the blob refers to it through the
pickle memo.
"""

from __future__ import annotations

import contextlib
import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from itertools import compress, islice
from typing import Any

import xxhash

from nbddp._objects.buffers.blobs import Source
from nbddp._objects.kinds.base import ATOMS, CONTAINERS, SET, Handler, Parts, Patching, Scanning, refill
from nbddp._objects.kinds.instances import is_plain_python
from nbddp._protocol.records import Blob, Kind, Record, Trait

FROM_LENGTH = 2048
#: With more members than this held elsewhere too, records for them would take minutes, so they go as copies.
MOST_SHARED = 50_000
_DEEPEST = 40
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__getattr__")


class _Bulk(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        with collector_paused():
            try:
                snapshot = obj.copy()
                seeds, copies = _seeds(snapshot, scan.knows, known_only=scan.differs_by_rank(obj))
                length, digest = len(snapshot), _Digest(keep=scan.unsteady)
                _dump(snapshot, seeds, digest, canonical=True)
            except (ValueError, RecursionError):  # too deep, or cycles among copies
                return CONTAINERS[type(obj)].describe(obj, scan)

        def chunks() -> Iterator[memoryview]:
            if (data := digest.kept) is None:
                with collector_paused():
                    _dump(_first(length, obj.copy()), seeds, data := io.BytesIO(), canonical=False)
            yield data.getbuffer()

        content = Source(Blob(digest.hash.digest(), digest.size), chunks)
        return Parts(Kind.BULK, type(obj), tuple(seeds), Trait.COPIES if copies else 0, content)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        return shell()

    def state_of(self, obj: Any) -> Any:
        return obj.copy()

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if isinstance(state, tuple):  # the seeds; otherwise a copy of the container, to undo with
            unpickler = _Unpickler(io.BytesIO(patch.blobs.private(record.blobs[0])))
            unpickler.seeds = iter(state)
            with collector_paused():
                state = unpickler.load()
        refill(obj, state)

    def children(self, obj: Any) -> Any:
        return CONTAINERS[type(obj)].children(obj)


BULK = _Bulk()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Making millions of objects would otherwise set off full collections again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _first(length: int, container: Any) -> Any:
    """Without what a thread in a library's code, such as a pool's callback, has appended since the scan."""
    if len(container) == length:
        return container
    return type(container)(islice(container.items() if type(container) is dict else container, length))


class _Digest:
    def __init__(self, keep: bool) -> None:
        self.hash, self.size = xxhash.xxh3_128(), 0
        self.kept = io.BytesIO() if keep else None

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.size += len(view)
        if self.kept is not None:
            self.kept.write(view)


class _Unpickler(pickle.Unpickler):
    seeds: Iterator[Any]

    def persistent_load(self, pid: Any) -> Any:
        return next(self.seeds)


def _dump(container: Any, seeds: list[Any], file: Any, canonical: bool) -> None:
    """The pickle opens by putting each seed in the memo, where its later mentions find it."""
    file.write((pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP) * len(seeds))
    pickler = pickle.Pickler(file, 5)
    pickler.memo = {id(seed): (index, seed) for index, seed in enumerate(seeds)}  # type: ignore[attr-defined,unused-ignore]
    pickler.fast = canonical  # without the memo, equal values give equal bytes
    pickler.dump(SET.state_of(container) if type(container) is set else container)


def _sole_count() -> int:
    """The reference count that `_seeds` sees for an object which one container alone holds."""
    holder: list[Any] = [[]]
    return max(map(sys.getrefcount, gc.get_referents(holder)))


def _seeds(snapshot: Any, knows: Callable[[Any], bool], known_only: bool) -> tuple[list[Any], bool]:
    """The members, at any depth, that need records; and whether some that should have one go as copies.

    The container that `snapshot` is a copy of holds each of its members too.
    """
    seeds: dict[int, Any] = {}
    copied: set[int] = set()
    level, once = [snapshot], _sole_count()
    for depth in range(_DEEPEST):
        sole = once + (depth == 0)
        members = gc.get_referents(*level)
        del level  # here and below: a reference left in a local would make a member look shared
        types = set(map(type, members)) - ATOMS
        if not types:
            return list(seeds.values()), bool(copied)
        members = list(compress(members, map(types.__contains__, map(type, members))))
        plain = {cls for cls in types if _is_plain(cls)}
        if plain == types and max(map(sys.getrefcount, members)) <= sole:
            level = members
        else:
            counts = list(map(sys.getrefcount, members))
            crowded = known_only or len(counts) - counts.count(sole) > MOST_SHARED
            level = []
            for member, count in zip(members, counts, strict=True):
                if type(member) not in plain:
                    seeds[id(member)] = member
                elif count <= sole or (type(member) is tuple and ATOMS.issuperset(map(type, member))):
                    level.append(member)
                elif not crowded or knows(member):
                    seeds[id(member)] = member
                elif id(member) not in copied:
                    copied.add(id(member))
                    level.append(member)
            del member
        del members
        if classes := plain - {list, dict, tuple}:
            seeds.update((id(cls), cls) for cls in sorted(classes, key=lambda cls: cls.__qualname__))
            level = [vars(m) if type(m) in classes and not isinstance(m, tuple) else m for m in level]
    raise RecursionError


def _is_plain(cls: Any) -> bool:
    """Whether pickle itself takes an instance apart just as the garbage collector sees it."""
    if cls in (list, dict, tuple):
        return True
    if any(getattr(cls, name, None) is not getattr(object, name, None) for name in _PICKLING):
        return False
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields") and not cls.__dictoffset__
    slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return is_plain_python(cls) and not slots and bool(cls.__dictoffset__) and cls.__module__ != "dataclasses"

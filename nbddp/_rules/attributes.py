"""When the notebook sets one attribute of an object that differs by rank, each rank keeps its other attributes.

`trainer.lr = 0.1` must not give every rank rank 0's `trainer.rank`. This works on records alone.
"""

from __future__ import annotations

import io
import logging
import pickle
from collections.abc import Collection
from typing import Any

from nbddp._objects.encoder import Encoder
from nbddp._objects.kinds.base import Parts, as_dict, items_of
from nbddp._protocol.records import Key, Kind, Record

_log = logging.getLogger(__name__)


class _Reference:
    """Stands for an object that has a record of its own. Callable, so that a method can be bound from it."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def __call__(self) -> None:
        raise TypeError("only its key is known")


class _Records:
    def __init__(self) -> None:
        self._references: dict[Key, _Reference] = {}

    def load(self, record: Record) -> tuple[Any, Any]:
        references = self._references

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: int) -> Any:
                return references.setdefault(record.refs[pid], _Reference(record.refs[pid]))

        shell, state = record.data[: record.shell[1]], record.data[record.shell[1] :]
        return Unpickler(io.BytesIO(shell)).load() if shell else None, Unpickler(io.BytesIO(state)).load()

    def encode(self, parts: Parts) -> Record:
        parts.sealed = True
        return Encoder({}, lambda reference, position: reference.key).encode(parts)

    def differ(self, one: dict[Any, Any], other: dict[Any, Any]) -> set[Any]:
        def form(items: dict[Any, Any], name: Any) -> Record:
            return self.encode(Parts(Kind.NAME, None, (items[name],) if name in items else ()))

        return {name for name in {*one, *other} if not form(one, name).same(form(other, name))}


def merged(before: Record, after: Record, own: Record, assigned: Collection[str] = ()) -> Record | None:
    """A rank's record with the notebook's change from `before` to `after` made to it; None if that is impossible."""
    if not (_all_small(Kind.OBJECT, before, after, own) and before.same_shell(own) and after.same_shell(own)):
        return None
    records = _Records()
    try:
        (shell, (old, *_)), (_, (new, *rest)), (_, (theirs, *_)) = map(records.load, (before, after, own))
        old, new, theirs = map(as_dict, (old, new, theirs))
        for name in records.differ(old, new).union(assigned):
            if name in new:
                theirs[name] = new[name]
            else:
                theirs.pop(name, None)
        return records.encode(Parts(Kind.OBJECT, shell, (items_of(theirs), *rest), own.traits))
    except Exception:  # its state is not a dict of attributes, or a value in it cannot be made from keys alone
        _log.debug("an object is replaced whole, since its attributes cannot be told apart", exc_info=True)
        return None


def overwritten(before: Record, after: Record, own: Record) -> list[Any]:
    """The keys of a dict that a rank loses its own value for, although the notebook changed only others."""
    if not _all_small(Kind.DICT, before, after, own):
        return []
    records = _Records()
    try:
        old, new, theirs = (as_dict(records.load(record)[1]) for record in (before, after, own))
        return [key for key in records.differ(old, theirs) - records.differ(old, new) if type(key) in (str, int)]
    except Exception:  # as above
        _log.debug("the keys of a dict cannot be told apart", exc_info=True)
        return []


def _all_small(kind: Kind, *records: Record) -> bool:
    """Whether each is of that kind, and has all its data in itself."""
    return all(record.kind is kind and not record.blobs for record in records)

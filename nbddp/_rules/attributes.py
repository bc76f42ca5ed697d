"""When the notebook sets one part of an object that differs by rank, each rank keeps its other parts.

`trainer.lr = 0.1` must not give every rank rank 0's `trainer.rank`. A part is an attribute, a dict's key or a list's
index. This works on records alone.
"""

from __future__ import annotations

import io
import logging
import pickle
from collections.abc import Collection, Hashable
from typing import Any

from nbddp._objects.encoder import Encoder
from nbddp._objects.kinds.base import Parts, as_dict, items_of
from nbddp._protocol.records import Key, Kind, Record

_log = logging.getLogger(__name__)
ATTRIBUTE, ITEM, _REST = "attribute", "item", "rest"
#: One of the three above, and the attribute's name, the item's key or a place in the state.
Part = tuple[str, Hashable]
Table = dict[Part, Any]


def merged(before: Record, after: Record, own: Record, assigned: Collection[Part] = ()) -> Record | None:
    """A rank's record with the notebook's change from `before` to `after` made to it; None if that is impossible.

    The `assigned` parts count as changed, whatever they were.
    """
    records = _Records()
    tables = records.tables(before, after, own)
    if tables is None or not (before.same_shell(own) and after.same_shell(own)):
        return None
    old, new, theirs = tables
    changed, apart = records.differ(old, new), records.differ(old, theirs).difference(assigned)
    if own.kind is Kind.LIST:  # an index means the same to both only if nothing has moved
        if old.keys() != new.keys() or changed & apart or not theirs.keys() >= changed.union(assigned):
            return None
    elif (
        ((_REST, 0) in changed & apart and own.kind is Kind.TENSOR)
        or (any(sort == _REST for sort, _ in changed & apart) and own.kind is Kind.OBJECT)
        or (_has_items(old) and not _has_items(new) and _has_items(theirs.keys() - old.keys()))
    ):  # the notebook's shape may not fit its memory
        return None
    changed.update(assigned)
    kept = {part: value for part, value in theirs.items() if part in new or part not in changed}
    return records.record(own, kept | {part: value for part, value in new.items() if part in changed})


def differing(one: Record, other: Record) -> set[Part] | None:
    """None if their parts cannot be told apart."""
    records = _Records()
    tables = records.tables(one, other)
    return records.differ(*tables) if tables else None


def filled_in(before: Record, after: Record) -> list[str]:
    """The attributes that were missing or None, and now have a value."""
    old, new = _Records().tables(before, after) or ({}, {})
    return [str(p[1]) for p, value in new.items() if p[0] == ATTRIBUTE and value is not None and old.get(p) is None]


def _has_items(parts: Collection[Part]) -> bool:
    return any(sort == ITEM for sort, _ in parts)


def _labelled(sort: str, pairs: Any) -> Table:
    return {(sort, name): value for name, value in pairs}


def _take_apart(kind: Kind, state: Any) -> Table:
    match kind, state:
        case Kind.DICT, items:
            return _labelled(ITEM, as_dict(items).items())
        case Kind.LIST, members:
            return _labelled(ITEM, enumerate(members))
        case Kind.TENSOR, fields:
            return _labelled(_REST, enumerate(fields))
        case Kind.CLASS, (name, attributes, registered):
            return _labelled(ATTRIBUTE, as_dict(attributes).items()) | _labelled(_REST, enumerate([name, registered]))
        case Kind.OBJECT, (attributes, other, members, pairs, setter):
            rest = _labelled(_REST, enumerate([other, members, setter, pairs is not None]))
            return _labelled(ATTRIBUTE, as_dict(attributes or ((), ())).items()) | _labelled(ITEM, pairs or ()) | rest
    raise ValueError("it has no parts")


def _put_together(kind: Kind, table: Table) -> Any:
    attributes, items, rest = (
        {name: value for (of, name), value in table.items() if of == sort} for sort in (ATTRIBUTE, ITEM, _REST)
    )
    match kind:
        case Kind.DICT:
            return items_of(items)
        case Kind.LIST | Kind.TENSOR:
            return tuple((items or rest).values())
        case Kind.CLASS:
            return rest[0], items_of(attributes), rest[1]
    other, members, setter, has_items = rest.values()
    return (
        items_of(attributes) if attributes else None,
        other,
        members,
        tuple(items.items()) if has_items else None,
        setter,
    )


class _Reference:
    """Stands for an object that has a record of its own. Callable, so that a method can be bound from it."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def __call__(self) -> None:
        raise TypeError("only its key is known")


class _Records:
    def __init__(self) -> None:
        self._references: dict[Key, _Reference] = {}

    def tables(self, *records: Record) -> list[Table] | None:
        if any(record.blobs or record.kind is not records[0].kind for record in records):
            return None
        try:
            return [_take_apart(record.kind, self._load(record, record.data[record.shell[1] :])) for record in records]
        except Exception:  # a value in it cannot be made from keys alone
            _log.debug("the parts of an object cannot be told apart", exc_info=True)
            return None

    def record(self, like: Record, table: Table) -> Record | None:
        try:
            shell = self._load(like, like.data[: like.shell[1]]) if like.shell[1] else None
            return self._encode(Parts(like.kind, shell, _put_together(like.kind, table), like.traits))
        except Exception:  # as above
            _log.debug("the parts of an object cannot be put together", exc_info=True)
            return None

    def differ(self, one: Table, other: Table) -> set[Part]:
        def form(table: Table, part: Part) -> Record:
            return self._encode(Parts(Kind.NAME, None, (table[part],) if part in table else ()))

        return {part for part in {*one, *other} if not form(one, part).same(form(other, part))}

    def _load(self, record: Record, data: bytes) -> Any:
        references = self._references

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: int) -> Any:
                return references.setdefault(record.refs[pid], _Reference(record.refs[pid]))

        return Unpickler(io.BytesIO(data)).load()

    def _encode(self, parts: Parts) -> Record:
        parts.sealed = True
        return Encoder({}, lambda reference, position: reference.key).encode(parts)

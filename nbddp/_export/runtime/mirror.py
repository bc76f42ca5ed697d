"""Makes some variables on other ranks equal to one rank's, in place. Runs in an exported script's processes.

In a notebook, plain cells work on one copy of everything, and the ranks get what those cells change. In a script each
rank has a copy of its own, which may differ: by training, by an unseeded generator, or because only rank 0 ran a cell.
So the objects that the variables reach are paired up with the source's by their paths, and compared by digest. Only
what differs is sent, and it is patched in place, so that aliases, optimizers and hooks follow.

Values can be lent: `give_back` returns to each rank its own wherever the source has not changed them since.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from nbddp._errors import NbddpError
from nbddp._export.runtime import packing, shapes
from nbddp._export.runtime.group import Group
from nbddp._export.runtime.packing import Packing, Refer
from nbddp._export.runtime.shapes import Items, Slot

#: A container with more items, or any after this many objects, is compared and sent with all that it holds.
_MOST_CHILDREN, _MOST_OBJECTS = 5_000, 200_000


class Node(NamedTuple):
    """One of the source's objects. Its token is its index in the table."""

    signature: Hashable
    children: dict[Hashable, int]
    #: None if it cannot be pickled, and each rank keeps its own.
    digest: bytes | None
    in_place: bool


class Mirror:
    """Every rank must make the same calls. Only the `receivers` are changed."""

    def __init__(self, namespace: dict[str, Any], group: Group, source: int, receivers: Collection[int]) -> None:
        self._namespace, self._group, self._source, self._receivers = namespace, group, source, receivers
        self._packing = Packing(namespace, group.device)
        self._objects: dict[int, Any] = {}
        self._tokens: dict[int, int] = {}  # by id
        self._slots: dict[str, int] = {}
        self._table: list[Node] = []
        self._whole: set[int] = set()
        # On a receiver: the table as it was lent, its own states from before, and what was made for the loan.
        self._lent: list[Node] = []
        self._own: dict[int, Items] = {}
        self._made: set[int] = set()

    def match(self, names: Iterable[str], *, lend: bool = False, pair_new: bool = True) -> None:
        """`pair_new` is False if the receivers did not run the code that made the source's new objects."""
        if not self._receivers:
            return
        group, is_source = self._group, self._group.rank == self._source
        common = set.intersection(*group.gather(packing.definitions(self._namespace)))
        self._packing = Packing(self._namespace, group.device, {name for name, _ in common})
        if is_source:
            self._survey(sorted(names))
        self._table, self._slots, self._whole = group.broadcast((self._table, self._slots, self._whole), self._source)
        wanted = self._compare(pair_new) if group.rank in self._receivers else set()
        if asked := sorted(set().union(*group.gather(wanted))):
            parcels = group.broadcast({token: self._pack(token) for token in asked} if is_source else {}, self._source)
            self._apply({token: parcels[token] for token in sorted(wanted)}, lend)
        if lend:
            self._lent = self._table

    def give_back(self, but: Collection[str] = ()) -> None:
        """Call it after a last `match`.

        `but` names what was written to, perhaps with the value that the source had, which leaves no trace. It stays
        as on the source: "x" is the variable, "x." also its object, and "x.*" also all that this holds.
        """
        assigned = {token for path in but for token in self._written(*path.partition("."))}
        for token, items in self._own.items():
            if token not in assigned and token in self._objects and not self._changed(token):
                self._put(token, items)
        self._own.clear()

    def _written(self, name: str, dot: str, star: str) -> set[int]:
        found = edge = {self._slots[name]} if name in self._slots else set()
        while dot and edge:
            edge = {child for token in edge for child in self._table[token].children.values()} - found
            found, dot = found | edge, star
        return found

    def _changed(self, token: int) -> bool:
        """Whether the source has changed it, or anything in it that would be lost with the loan."""
        pending = [token]
        for one in pending:
            if one >= len(self._lent) or self._lent[one].digest != self._table[one].digest:
                return True
            inside = self._table[one].children.values()
            pending += [c for c in inside if (c in self._made or not self._table[c].in_place) and c not in pending]
        return False

    # On the source.

    def _survey(self, names: list[str]) -> None:
        for name in names:
            if name not in self._slots:
                self._slots[name] = self._adopt(len(self._objects), Slot(self._namespace, name))
        edges: list[dict[Hashable, int]] = []
        while len(edges) < len(self._objects):
            token = len(edges)
            items = self._children(self._objects[token])
            crowded = len(self._objects) > _MOST_OBJECTS and type(self._objects[token]) in (list, tuple, dict)
            if crowded or len(items) > _MOST_CHILDREN:
                self._whole.add(token)
            edges.append({} if token in self._whole else {key: self._token(child) for key, child in _keyed(items)})
        self._table = [
            Node(_signature(obj), edges[token], self._digest(token), shapes.shape_of(obj) is not None)
            for token, obj in self._objects.items()
        ]

    def _token(self, obj: Any) -> int:
        return self._tokens[id(obj)] if id(obj) in self._tokens else self._adopt(len(self._objects), obj)

    def _pack(self, token: int) -> tuple[bytes, bytes]:
        """How to make the object, and how to fill it."""
        obj, dumps = self._objects[token], self._packing.dumps
        if shape := shapes.shape_of(obj):
            return dumps(shape.blank(obj)), dumps(shape.get(obj), self._refer(token))
        return dumps(obj, self._refer(token)), b""

    # On both sides.

    def _adopt(self, token: int, obj: Any) -> int:
        self._objects[token], self._tokens[id(obj)] = obj, token
        return token

    def _children(self, obj: Any) -> Items:
        return shapes.children(obj, shapes.shape_of(obj))

    def _refer(self, token: int) -> Refer:
        """Inside an object that is copied whole, only patched objects go by token: copies could form a cycle."""
        obj = self._objects[token]
        if shape := shapes.shape_of(obj):
            itself = obj if not shape.has_children else None  # an array's state is the array
            return lambda part: None if part is itself else self._tokens.get(id(part))
        members = {id(part) for part in obj} if isinstance(obj, tuple) else set()

        def refer(part: Any) -> int | None:
            known = self._tokens.get(id(part))
            return known if known is not None and (id(part) in members or shapes.shape_of(part)) else None

        return refer

    def _digest(self, token: int) -> bytes | None:
        obj = self._objects[token]
        if shapes.stays_put(obj):
            return None
        shape = shapes.shape_of(obj)
        try:
            if token in self._whole:
                return self._packing.bulk_digest(obj, self._refer(token))
            flat = shape is not None or type(obj) is tuple
            return self._packing.digest(shape.get(obj) if shape else obj, self._refer(token), flat=flat)
        except Exception:  # pickling runs arbitrary code, and may raise anything
            return None

    # On a receiver.

    def _compare(self, pair_new: bool) -> set[int]:
        """Pair own objects with the table's, and return the tokens that must be sent."""
        for name, token in self._slots.items():
            if token not in self._objects:
                self._adopt(token, Slot(self._namespace, name))
        for token in [t for t, obj in self._objects.items() if _signature(obj) != self._table[t].signature]:
            self._forget(token)
        pending = list(self._objects) if pair_new else []
        for token in pending:
            own = dict(_keyed(self._children(self._objects[token]))) if self._table[token].children else {}
            for key, child in self._table[token].children.items():
                free = key in own and child not in self._objects and id(own[key]) not in self._tokens
                if free and _signature(own[key]) == self._table[child].signature:
                    pending.append(self._adopt(child, own[key]))
        # Copies first, and inner ones before outer: what holds one that differs then differs too.
        for token in sorted(self._objects, reverse=True):
            node = self._table[token]
            if not node.in_place and node.digest is not None and self._digest(token) != node.digest:
                self._forget(token)
        return {
            token
            for token, node in enumerate(self._table)
            if node.digest is not None
            and (token not in self._objects or (node.in_place and self._digest(token) != node.digest))
        }

    def _forget(self, token: int) -> None:
        self._tokens.pop(id(self._objects.pop(token)), None)

    def _apply(self, parcels: dict[int, tuple[bytes, bytes]], lend: bool) -> None:
        fresh = parcels.keys() - self._objects.keys()

        def find(token: int) -> Any:
            if token in self._objects:
                return self._objects[token]
            if token not in parcels:
                return self._stand_in(token, find)
            made = self._packing.loads(parcels[token][0], find)
            self._adopt(token, made[0](*made[1:]) if self._table[token].in_place else made)
            return self._objects[token]

        patched = [token for token in parcels if self._table[token].in_place]
        if lend:
            self._made |= fresh
            self._own.update({token: _snapshot(self._objects[token]) for token in patched if token not in fresh})
        for token in reversed(patched):
            find(token)
            self._put(token, self._packing.loads(parcels[token][1], find))

    def _put(self, token: int, items: Items) -> None:
        shape = shapes.shape_of(self._objects[token])
        assert shape is not None
        shape.put(self._objects[token], items)

    def _stand_in(self, token: int, find: Any) -> Any:
        node = self._table[token]
        if "module" in node.children and not node.in_place:  # a wrapper that this rank never made
            return find(node.children["module"])
        return Unavailable(str(node.signature), self._source)


class Unavailable:
    """Stands for an object that only another rank has, and that cannot be pickled. Any use of it raises."""

    def __init__(self, kind: str, rank: int) -> None:
        self._message = f"This {kind} exists only on rank {rank}, and cannot be pickled. Create it in a %%ddp cell."

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NbddpError(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __enter__ = __exit__ = __reduce__ = _refuse


def _keyed(items: Items) -> Iterable[tuple[Hashable, Any]]:
    """The objects among a state's keys and values, each under a key that means the same on every rank."""
    for position, (key, value) in enumerate(items):
        plain_key = type(key) in (str, int)
        if not shapes.is_atom(value):
            yield key if plain_key else (position,), value
        if not shapes.is_atom(key):
            yield (position, "key"), key


def _signature(obj: Any) -> Hashable:
    shape = shapes.shape_of(obj)
    return (type(obj).__qualname__, shape.layout(obj)) if shape else type(obj).__qualname__


def _snapshot(obj: Any) -> Items:
    shape = shapes.shape_of(obj)
    assert shape is not None
    items = shape.get(obj)
    if isinstance(obj, torch.Tensor | np.ndarray):
        items[0] = "data", items[0][1].clone() if isinstance(obj, torch.Tensor) else obj.copy()
    return items

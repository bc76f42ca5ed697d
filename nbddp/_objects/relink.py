"""Swaps objects that could not be patched in place for their replacements, wherever Python lets one do that.

Runs wherever objects are patched. Afterwards no container, closure cell, attribute or bound method holds an old one.
"""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Sequence
from typing import Any

from nbddp._objects.kinds import subclasses
from nbddp._objects.kinds.base import own_dict
from nbddp._objects.table import Entry, Table


def relink(swaps: Sequence[tuple[Any, Any]], table: Table) -> set[int]:
    """Returns the ids of the old objects that something still holds, such as an object written in C."""
    new = {id(old): fresh for old, fresh in swaps}
    known = [entry.obj for entry in table.entries.values()]
    storages = {id(old): fresh for old, fresh in swaps if type(old).__name__ == "UntypedStorage"}
    if storages:
        from nbddp._objects.kinds.tensors import repoint

        repoint(known, storages)
    retired = [old for old, _ in swaps if id(old) not in storages]
    # The collector does not track a dict that holds only arrays and the like, so add the ones that are known.
    untracked = [*(obj for obj in known if type(obj) is dict), table.namespace.variables]
    ours = {id(new), id(known), id(retired), *map(id, swaps)}
    origins = {id(old): {id(old)} for old in retired}  # for a tuple too: the old objects that it leads to
    stuck: set[int] = set()
    done = 0
    while wanted := tuple(retired[done:]):
        done = len(retired)
        for holder in (*gc.get_referrers(*wanted), *untracked):
            if id(holder) in ours or id(holder) in new or holder is wanted or type(holder) in (types.FrameType, Entry):
                continue
            _swap_in(holder, new)
            if type(holder) is not dict and (
                held := [origins[id(r)] for r in gc.get_referents(holder) if id(r) in origins]
            ):
                if (rebuilt := _rebuilt(holder, new)) is None:
                    stuck.update(*held)
                else:
                    new[id(holder)], origins[id(holder)] = rebuilt, set().union(*held)
                    retired.append(holder)
    return stuck


def _swap_in(holder: Any, new: dict[int, Any]) -> None:
    base = subclasses.container_of(holder)
    if base and issubclass(base, dict):
        pairs = tuple(base.items(holder))
        if any(id(key) in new for key, _ in pairs):
            pairs = tuple((new.get(id(key), key), value) for key, value in pairs)
            subclasses.put_contents(holder, base, None, pairs)
        for key, value in pairs:
            if id(value) in new:
                base.__setitem__(holder, key, new[id(value)])
    elif base in (list, collections.deque):
        for index in [index for index, value in enumerate(base.__iter__(holder)) if id(value) in new]:
            base.__setitem__(holder, index, new[id(base.__getitem__(holder, index))])
    elif base is set:
        subclasses.put_contents(holder, set, [new.get(id(member), member) for member in set.__iter__(holder)], None)
    elif type(holder) is types.CellType:
        holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
    if type(holder) is not dict and not issubclass(type(holder), type) and own_dict(holder) is not holder:
        held = subclasses.fields(holder)
        subclasses.put_fields(holder, {name: new[id(value)] for name, value in held.items() if id(value) in new})


def _rebuilt(holder: Any, new: dict[int, Any]) -> Any:
    """A copy, with the replacements, of a holder that cannot be changed. None if there can be none."""
    cls: Any = type(holder)
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__):
        return tuple.__new__(cls, [new.get(id(member), member) for member in holder])
    if cls is types.MethodType:
        return cls(*(new.get(id(part), part) for part in (holder.__func__, holder.__self__)))
    if cls in (types.BuiltinMethodType, types.MethodWrapperType):
        return getattr(new.get(id(holder.__self__)), holder.__name__, None)
    return None

"""Swaps objects that could not be patched in place for their replacements, wherever Python lets one do that.

Runs wherever objects are patched. Afterwards no dict, list, closure cell or attribute holds an old one.
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Sequence
from typing import Any

from nbddp._objects.table import Table


def relink(swaps: Sequence[tuple[Any, Any]], table: Table) -> None:
    """A tuple cannot be changed, so the sender sends again those that it knows of."""
    new = {id(old): fresh for old, fresh in swaps}
    known = [entry.obj for entry in table.entries.values()]
    storages = {id(old): fresh for old, fresh in swaps if type(old).__name__ == "UntypedStorage"}
    if storages:
        from nbddp._objects.kinds.tensors import repoint

        repoint(known, storages)
    others = tuple(old for old, _ in swaps if id(old) not in storages)
    if not others:
        return
    # The collector does not track a dict that holds only arrays and the like, so add the ones that are known.
    for holder in (*gc.get_referrers(*others), *(obj for obj in known if type(obj) is dict), table.namespace.variables):
        if holder is not new and holder is not sys._getframe():
            _swap_in(holder, new)


def _swap_in(holder: Any, new: dict[int, Any]) -> None:
    if isinstance(holder, dict):
        if any(id(key) in new for key in holder):
            items = [(new.get(id(key), key), value) for key, value in holder.items()]
            holder.clear()
            holder.update(items)
        for key in [key for key, value in holder.items() if id(value) in new]:
            holder[key] = new[id(holder[key])]
    elif isinstance(holder, list):
        for index in [index for index, value in enumerate(holder) if id(value) in new]:
            holder[index] = new[id(holder[index])]
    elif isinstance(holder, types.CellType):
        holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
    elif type(holder).__dictoffset__ and not isinstance(holder, type):
        _swap_in(object.__getattribute__(holder, "__dict__"), new)

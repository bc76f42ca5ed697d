"""Checks an object that was patched by code of its own class, and finds another way if it came out wrong.

Runs wherever objects are patched, at the end of a patch, so nothing here raises. The measure is a new object made from
the same record, which is what pickle would give. Types that nbddp knows to be safe never come here.
"""

from __future__ import annotations

import contextlib
import logging
import weakref
from typing import Any

from nbddp._objects.kinds.base import Handler
from nbddp._objects.scan import Scan
from nbddp._objects.table import Entry, Table
from nbddp._protocol.records import Key, Record

_log = logging.getLogger(__name__)


class Known:
    """Every name, and every object in the table, but for some."""

    def __init__(self, table: Table, but: set[Key]) -> None:
        self._entries, self._but = table.entries, but

    def __contains__(self, key: object) -> bool:
        return key not in self._but and (isinstance(key, str) or key in self._entries)


def form(table: Table, key: Key, obj: Any, twin: Any) -> dict[Key, Record]:
    """How `obj` would encode under that key, with those of its parts that have none. `twin` counts as itself."""
    assert isinstance(key, int)
    entry = table.entries[key]
    table.put(key, Entry(obj, entry.record))
    table.keys[id(twin)] = key
    try:
        scan = Scan(table, 0, trial=True)
        scan.visit([key], avoid=Known(table, {key}))
        return scan.records
    finally:
        del table.keys[id(twin)]
        table.put(key, entry)


def _alike(one: dict[Key, Record], other: dict[Key, Record]) -> bool:
    return one.keys() == other.keys() and all(record.same(other[key]) for key, record in one.items())


def made_like(table: Table, key: Key, handler: Handler, old: Any, fresh: Any, patched: bool) -> bool:
    """Whether `old` is, or could be made, what `fresh` is. `patched`: it has been filled from the same record."""
    try:

        def is_alike() -> bool:
            return _alike(form(table, key, fresh, old), form(table, key, old, fresh))

        if not (patched and is_alike()):
            if not handler.adopt(old, fresh):
                return False
            if not (handler.adopts_surely(old) or is_alike()):
                return False
    except Exception:  # it runs the user's code
        _log.debug("a %s cannot take a copy's contents", type(old).__name__, exc_info=True)
        return False
    return True


def put_off_finalizer(retired: Any, successor: Any) -> None:
    """Its `__del__` could close what the two share."""
    if hasattr(type(retired), "__del__"):
        with contextlib.suppress(TypeError):  # its class allows no weak reference
            weakref.finalize(successor, [retired].clear).atexit = False

"""How far it reaches when an object cannot be pickled. Runs on a rank, on a scan that has finished visiting.

The other side never gets a library's object with a part missing, nor a new object that nothing there can reach.
"""

from __future__ import annotations

from collections import deque

from nbddp._objects.scan import Scan
from nbddp._protocol.records import Key, Kind, Record, Trait


def spread_failures(scan: Scan) -> None:
    """Make opaque each new library object that holds something unpicklable, such as a writer with a thread.

    A copy of it with a part missing would be of no use, and its `__del__` could do harm. The user's own objects and
    plain containers come back with a stand-in for just that part.
    """
    if not scan.failures:
        return
    parents = scan.parents()
    pending = [key for key in scan.failures if isinstance(key, int)]
    reasons = {key: scan.failures[key] for key in pending}
    while pending:
        key = pending.pop()
        for parent in parents.get(key, ()):
            record = scan.records[parent]
            if parent in reasons or parent in scan.table.entries or isinstance(parent, str):
                continue
            if record.traits & Trait.TRAINABLE or record.kind is Kind.CLASS:
                continue
            reasons[parent] = reasons[key]
            pending.append(parent)
            if record.traits & Trait.LIBRARY:
                scan.records[parent] = scan.opaque(parent, reasons[parent])


def without_orphans(scan: Scan, changed: dict[Key, Record]) -> dict[Key, Record]:
    """Leave out the new objects that only an opaque one holds."""
    kept = {key: record for key, record in changed.items() if isinstance(key, str) or key in scan.table.entries}
    pending = deque(kept.values())
    while pending:
        for ref in pending.popleft().refs:
            if ref in changed and ref not in kept:
                kept[ref] = changed[ref]
                pending.append(kept[ref])
    return kept

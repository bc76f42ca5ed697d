"""Which of the objects that two ranks have just made are the same object of the notebook.

A new object's key comes from the first path that led to it. Ranks that did the same agree on it, unless one met the
object by an alias of its own. That rank's keys are then renamed to the lead's.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from nbddp._protocol.records import Key, Kind, Record
from nbddp._rules.ledger import Records


def find(lead: Records, other: Records, known: Container[Key]) -> dict[int, int]:
    """The lead's key, by the other's, for each pair of new objects that hold the same place on both."""
    found: dict[int, int] = {}
    taken: set[Key] = set()
    pending = [(lead[key], other[key]) for key in lead.keys() & other.keys() if lead[key].refs != other[key].refs]
    while pending:
        for ours, theirs in _same_places(*pending.pop()):
            if isinstance(ours, str) or isinstance(theirs, str) or ours in taken or theirs in found:
                continue
            only_ours = ours in lead and ours not in other and ours not in known
            only_theirs = theirs in other and theirs not in lead and theirs not in known
            if only_ours and only_theirs and _alike(lead[ours], other[theirs]):
                found[theirs] = ours
                taken.add(ours)
                pending.append((lead[ours], other[theirs]))
    return found


def renamed(records: Records, keys: Mapping[int, int]) -> Records:
    names: dict[Key, Key] = dict(keys.items())
    return {names.get(key, key): record.renamed(names) for key, record in records.items()}


def _same_places(ours: Record, theirs: Record) -> list[tuple[Key, Key]]:
    other_keys = ours.kind in (Kind.DICT, Kind.SET) and ours.digest != theirs.digest
    if other_keys or len(ours.refs) != len(theirs.refs):
        return []
    return list(zip(ours.refs, theirs.refs, strict=True))


def _alike(a: Record, b: Record) -> bool:
    return a.kind is b.kind and (a.kind is not Kind.OBJECT or a.shell == b.shell)

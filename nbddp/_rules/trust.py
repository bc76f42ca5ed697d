"""After a cell that ended badly on GPUs: which of the ranks' results can be trusted.

NCCL leaves garbage where an aborted collective was to write, and the GPU goes on computing with it. These rules look at
a rank's report before it is merged, so that garbage never takes the place of a good value.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from nbddp._protocol.messages import Condition
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules.ledger import Ledger, Records


def on_gpu(records: Records) -> set[Key]:
    return {k for k, r in records.items() if r.kind is Kind.SHARD or (r.kind is Kind.STORAGE and r.traits & Trait.GPU)}


def below(ledger: Ledger, records: Records, roots: Iterable[Key]) -> set[Key]:
    """The objects that `roots` lead to on a rank that has reported `records`."""
    found: set[Key] = set()
    pending = list(roots)
    while pending:
        key = pending.pop()
        if isinstance(key, int) and key not in found:
            found.add(key)
            pending += (records.get(key) or ledger.notebook.get(key) or ABSENT).refs
    return found


def best(conditions: Mapping[int, Condition]) -> int:
    """The rank whose replicas all ranks take."""
    return min(conditions, key=lambda rank: (conditions[rank], rank))


def may_count(record: Record, of_replicas: bool) -> bool:
    """Whether it is state that a host advances with each step, and that has not been put back with the weights."""
    if of_replicas:
        return bool(record.traits & Trait.SCHEDULER)
    if record.kind is Kind.NAME:
        return not record.refs
    on_host = record.kind is Kind.STORAGE and not record.traits & Trait.GPU
    return on_host or record.kind in (Kind.LIST, Kind.DICT, Kind.SET, Kind.BULK, Kind.OBJECT, Kind.CELL, Kind.ARRAY)


def untrusted(
    ledger: Ledger, records: Records, spoilt: Collection[Key], lost: Iterable[Key], replaced: Collection[Key] = ()
) -> set[Key]:
    """What to leave out of a rank's records: the spoilt memory, all that `lost` leads to, and what must go with those.

    A new object cannot be left out without whatever holds it. What is `replaced` by another rank's does no harm.
    """
    trained = below(ledger, records, lost) & records.keys()
    keys = {*spoilt, *trained}.difference(replaced)
    parents = _parents(records, replaced)
    pending = [key for key in keys if key not in ledger]
    while pending:
        for parent in parents.get(pending.pop(), set()) - keys:
            keys.add(parent)
            if isinstance(parent, int) and parent not in ledger:
                pending.append(parent)
    return keys


def overwritten(ledger: Ledger, records: Records, blanked: Collection[Key]) -> set[Key]:
    """The holders in which a blanked storage would take a good value's place. Any other is worth having with it."""
    parents = _parents(records)
    tensors = {tensor for storage in blanked for tensor in parents.get(storage, ())}
    holders = tensors | {holder for tensor in tensors if tensor not in ledger for holder in parents.get(tensor, ())}
    return {key for key in holders if key in ledger and records[key].kind is not Kind.LIST}


def _parents(records: Records, but: Collection[Key] = ()) -> dict[Key, set[Key]]:
    parents: dict[Key, set[Key]] = {}
    for key, record in records.items():
        if key not in but:
            for ref in record.refs:
                parents.setdefault(ref, set()).add(key)
    return parents

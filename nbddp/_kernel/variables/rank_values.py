"""Makes a copy, in the kernel, of the value that one rank has. The notebook's variables and table are left alone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.patch import Patch
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Namespace, Table
from nbddp._protocol.records import ABSENT, Key, Kind
from nbddp._rules.ledger import EVERY, Ledger, Records


def of(side: NotebookSide, name: str) -> list[Any]:
    """Every rank's value. After a resize, those of the pool that made it."""
    size = side.ledger.parked_size(side.ledger.reach([name], EVERY, names=False))
    ledger = side.ledger.at_size(size) if size else side.ledger
    side.pull([name])
    return [_of_rank(side, ledger, name, rank) for rank in ledger.ranks]


def _of_rank(side: NotebookSide, ledger: Ledger, name: str, rank: int) -> Any:
    """It is made of the notebook's own objects wherever that rank's are the same."""
    entries = side.table.entries
    keys = ledger.reach([name], rank, names=False) - {name}
    records: Records = {key: record for key in keys for record in ledger.records(key, rank)}
    code = {key for key in records if key in entries and records[key].kind in (Kind.CLASS, Kind.FUNCTION)}

    def is_own(key: Key) -> bool:
        return rank in ledger.own_records(key) and records[key].kind is not Kind.SHARD  # the notebook has the whole

    apart = {key for key in records if key not in entries or is_own(key)} - code
    while holders := {key for key in records.keys() - apart - code if not apart.isdisjoint(records[key].refs)}:
        apart |= holders
    changed: Records = {"@value": ledger.record(name, rank) or ABSENT, **{key: records[key] for key in apart}}
    value = decode(side, changed, "@value", records.keys() - apart)
    return Remote(f"`{name}` is not defined on rank {rank}") if value is UNBOUND else value


def decode(side: NotebookSide, records: Records, name: str, borrowed: Iterable[Key] = ()) -> Any:
    """The value that `records` give one of nbddp's own names. They may refer to `borrowed` objects of the notebook."""
    scratch = Table(Namespace(side.namespace.variables), in_notebook=True)
    for key in borrowed:
        scratch.put(key, side.table.entries[key])
    reader = side.reader([blob for record in records.values() for blob in record.blobs], records)
    patch = Patch(scratch, records, reader)
    patch.prepare()
    patch.finish(None)
    return scratch.namespace.get(name)

"""What each rank must be sent before a cell, so that it has the ledger's value of all that the cell can reach."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Set
from dataclasses import dataclass, field

import xxhash

from nbddp._errors import NbddpError
from nbddp._protocol.records import Key, Kind, Record
from nbddp._rules.ledger import EVERY, Ledger, Records


@dataclass
class Parcel:
    """One for all the ranks that lack the same."""

    records: Records
    #: Names whose value there is out of date, and that the cell does not reach. Left bound, they could be read stale.
    outdated: list[Key]
    ranks: list[int] = field(default_factory=list)


def parcels(
    ledger: Ledger, roots: Set[Key], ranks: Collection[int], unbind: bool = True, leave: Set[Key] = frozenset()
) -> list[Parcel]:
    """Without `unbind`, no name counts as outdated. Nor is any key in `leave` sent."""
    anything_lacking = any(ledger.lacking(rank) for rank in ranks)
    reached = ledger.reach(roots, EVERY) if anything_lacking else set()
    same_for_all = reached.isdisjoint(ledger.per_rank)
    by_contents: dict[object, Parcel] = {}
    for rank in ranks:
        keys = reached & ledger.lacking(rank)
        if keys and not same_for_all:
            keys &= ledger.reach(roots, rank)
        records = {key: record for key in keys - leave for record in ledger.records(key, rank)}
        outdated = (ledger.lacking(rank) & ledger.names) - keys if unbind else set()
        contents = frozenset((key, id(record)) for key, record in records.items()), frozenset(outdated)
        by_contents.setdefault(contents, Parcel(records, list(outdated))).ranks.append(rank)
    return list(by_contents.values())


def refused(ledger: Ledger, roots: Set[str], needed: Set[str]) -> Records:
    """Stand-ins for the names whose value differed by rank in a pool of another size: no value of theirs is right.

    Raises if the cell is sure to read one, as it is those that are `needed`.
    """
    stand_ins: Records = {}
    if not ledger.has_parked:
        return stand_ins
    for name in sorted(ledger.names & ledger.reach(roots, EVERY)):
        size = ledger.parked_size(ledger.reach([name], EVERY, names=False))
        if size and ":" not in name:  # "config:LR" is an attribute of a module, which cannot hold a stand-in
            why = (
                f"`{name}` was made for each of {size} ranks, and the pool now has {ledger.size}. Make it "
                f"again in a %%ddp cell, assign it in a plain cell, or go back to {size} ranks."
            )
            if name in needed:
                raise NbddpError(why)
            stand_ins[name] = refusal(why)
    return stand_ins


def refusal(why: str) -> Record:
    """A record for a name that has no value on a rank, and says why when it is used."""
    return Record(Kind.OPAQUE, pickle.dumps(("", "", why)), digest=xxhash.xxh3_128_digest(why.encode()))

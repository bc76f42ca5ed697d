"""Models and optimizers that DDP should keep equal: making them so after a failure, and seeing when they are not."""

from __future__ import annotations

from collections.abc import Collection, Set

from nbddp._protocol.records import ABSENT, Key, Kind, Trait
from nbddp._rules.ledger import NOTEBOOK, Ledger


def agree(ledger: Ledger, source: int, replicas: Collection[Key], gone: Collection[int]) -> set[Key]:
    """After a failure, make replicas and their optimizers what one rank has. Returns the keys new to the notebook."""
    keys = ledger.reach(replicas, source, names=False, stop=lambda record: record.kind is Kind.CLASS)
    for name in ledger.names & ledger.per_rank:
        if _others_missed(ledger, name, source, gone):
            below = ledger.reach([name], source, names=False)
            if not below.isdisjoint(replicas):
                keys |= {name, *(key for key in below if key not in ledger.notebook)}
    return ledger.take_from(source, keys, everywhere=True)


def _others_missed(ledger: Ledger, name: str, source: int, gone: Collection[int]) -> bool:
    """Whether it names a model or an optimizer, and differs only on ranks that died or never got to bind it."""
    values = {rank: ledger.record(name, rank) or ABSENT for rank in ledger.ranks}
    value = values[source]
    if len(value.refs) != 1 or not (ledger.record(value.refs[0], source) or ABSENT).traits & Trait.TRAINABLE:
        return False
    return all(rank in gone or value.same(other) or ABSENT.same(other) for rank, other in values.items())


def diverged(ledger: Ledger, changed: Set[Key], names: Set[str]) -> list[str]:
    """The models among `names` whose parameters a cell has left different from rank to rank, by one name each."""
    storages = {key for key in ledger.per_rank & changed if ledger.notebook.get(key, ABSENT).kind is Kind.STORAGE}
    if not storages:
        return []
    #: For each set of diverged storages: the variables that hold it, each with the number of objects that it has.
    holders: dict[frozenset[Key], list[tuple[int, str]]] = {}
    for name in ledger.names & names:
        below = ledger.reach([name], NOTEBOOK, names=False)
        records = [ledger.notebook[key] for key in below]
        apart = frozenset(record.storage for record in records if record.traits & Trait.PARAMETER) & storages
        if apart:  # Keras keeps a metric's running sums as parameters
            own = (key for key in below if ledger.notebook[key].traits & Trait.TALLY)
            apart -= ledger.reach(own, NOTEBOOK, names=False)
        if apart and any(record.traits & Trait.TRAINABLE for record in records):
            holders.setdefault(apart, []).append((len(records), name))
    # The whole model rather than one of its layers, and the model itself rather than a trainer that holds it.
    whole = [apart for apart in holders if not any(apart < other for other in holders)]
    return sorted(min(holders[apart])[1] for apart in whole)

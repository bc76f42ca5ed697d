"""Pure rules for what the ranks report: which of their new objects are the same, and which values to trust."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping

from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules.ledger import EVERY, NOTEBOOK, Ledger

Records = dict[Key, Record]


def counterparts(lead: Records, other: Records, known: Container[Key]) -> dict[int, int]:
    """New objects that hold the same place on two ranks but got different keys: the lead's key, by the other's.

    A key comes from the first path that led to the object, and a rank may have met it by an alias of its own.
    """
    found: dict[int, int] = {}
    taken: set[Key] = set()
    pending: list[tuple[Key, Key]] = [(key, key) for key in lead.keys() & other.keys()]
    while pending:
        keys = pending.pop()
        ours, theirs = lead[keys[0]], other[keys[1]]
        if len(ours.refs) != len(theirs.refs) or (ours.kind in (Kind.DICT, Kind.SET) and ours.digest != theirs.digest):
            continue
        for a, b in zip(ours.refs, theirs.refs, strict=True):
            if isinstance(a, str) or isinstance(b, str) or a in known or b in known or a in taken or b in found:
                continue
            if a in lead and b in other and a not in other and b not in lead and _alike(lead[a], other[b]):
                found[b] = a
                taken.add(a)
                pending.append((a, b))
    return found


def _alike(a: Record, b: Record) -> bool:
    return a.kind is b.kind and (a.kind is not Kind.OBJECT or a.shell == b.shell)


def renamed(records: Records, keys: Mapping[int, int]) -> Records:
    names: dict[Key, Key] = dict(keys.items())
    return {names.get(key, key): record.renamed(names) for key, record in records.items()}


def keep_wrappers(ledger: Ledger, key: Key, record: Record, in_notebook: Container[Key]) -> Record:
    """The notebook sees a wrapped model as the plain one. When it edits the holder, the ranks keep their wrapper."""
    old = ledger.base.get(key)
    seen_as: dict[Key, list[Key]] = {}
    for ref in old.refs if old else ():
        plain = ref
        while plain not in in_notebook and plain in ledger.base and ledger.base[plain].kind is Kind.WRAPPER:
            plain = ledger.base[plain].refs[0]
        seen_as.setdefault(plain, []).append(ref)
    if all(ref == plain for plain, refs in seen_as.items() for ref in refs):
        return record
    record = record.renamed({})
    record.refs = tuple(seen_as[ref].pop(0) if seen_as.get(ref) else ref for ref in record.refs)
    return record


def agree(ledger: Ledger, source: int, replicas: Collection[Key], gone: Collection[int]) -> set[Key]:
    """After a failure, make replicas and their optimizers what one rank has. Returns the keys new to the notebook."""
    keys = ledger.reach(replicas, source, names=False, stop=lambda record: record.kind is Kind.CLASS)
    for name in ledger.names & ledger.own.keys():  # a rank that died never bound `net` and `opt`
        record = ledger.record(name, source) or ABSENT
        differing = [rank for rank in ledger.stale if not record.same(ledger.record(name, rank))]
        missed = all(rank in gone or (ledger.record(name, rank) or ABSENT).same(ABSENT) for rank in differing)
        if (
            missed
            and len(record.refs) == 1
            and (ledger.record(record.refs[0], source) or ABSENT).traits & Trait.TRAINABLE
        ):
            below = ledger.reach([name], source, names=False)
            if not below.isdisjoint(replicas):
                keys |= {key for key in below if key not in ledger.base} | {name}
    return ledger.take_from(source, keys, everywhere=True)


def diverged(ledger: Ledger, changed: Collection[Key], names: Collection[str]) -> list[str]:
    """The models among `names` whose parameters this cell has left different from rank to rank."""
    storages = {key for key in ledger.own.keys() & changed if ledger.variants(key)[0].kind is Kind.STORAGE}
    models: dict[frozenset[Key], tuple[int, str]] = {}
    for name in sorted(ledger.names.intersection(names)) if storages else ():
        keys = ledger.reach([name], NOTEBOOK, names=False)
        records = [ledger.base[key] for key in keys]
        apart = (
            frozenset(r.refs[r.shell[2]] for r in records if r.traits & Trait.PARAMETER) & storages & ledger.base.keys()
        )
        if apart and any(record.traits & Trait.TRAINABLE for record in records):
            models[frozenset(apart)] = min(models.get(frozenset(apart), (len(keys), name)), (len(keys), name))
    return sorted(name for keys, (_, name) in models.items() if not any(keys < other for other in models))


def too_large(ledger: Ledger, behind: Collection[Key], held: Container[Key], limit: int) -> set[Key]:
    """Those of the keys that the notebook is behind on that belong only to variables above the limit."""

    def cost(keys: Collection[Key]) -> int:
        wanted = (key for key in keys if key in behind or key not in held)
        variants = (v for key in wanted for v in ledger.variants(key)[: None if _is_shard(ledger, key) else 1])
        return sum(blob.size for record in variants for blob in record.blobs)

    if cost(ledger.reach(behind, NOTEBOOK, names=False)) <= limit:
        return set()
    large: set[Key] = set()
    small: set[Key] = set()
    for name in ledger.names:
        keys = ledger.reach([name], NOTEBOOK, names=False)
        (large if cost(keys) > limit else small).update(keys)
    return (large - small).intersection(behind)


def _is_shard(ledger: Ledger, key: Key) -> bool:
    return any(record.kind is Kind.SHARD for record in ledger.variants(key))


def of_ranks_only(ledger: Ledger, name: str) -> bool:
    """Whether the ranks' value of a name is more than a copy of the notebook's."""
    keys = ledger.reach([name], EVERY, names=False)
    special = any(
        r.kind is Kind.WRAPPER or r.traits & (Trait.GPU | Trait.SHARDED | Trait.SIZED)
        for k in keys
        for r in ledger.variants(k)
    )
    return special or not keys.isdisjoint(ledger.own) or ledger.torn(keys) is not None

"""Gets a cell's inputs to the ranks: finds what the notebook has changed, then what each rank lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from nbddp._errors import NbddpError
from nbddp._kernel.variables import reports
from nbddp._kernel.variables.notebook_side import Shared, refusal
from nbddp._objects.names import Names
from nbddp._objects.scan import Scan, source_texts
from nbddp._protocol.records import Changes, Key, Kind, Record, Trait, encode_changes
from nbddp._rules import merging
from nbddp._rules.ledger import EVERY
from nbddp._usercode.module_variables import ModuleVariables


@dataclass
class Inputs:
    """What a cell reaches in the notebook. Nothing has been changed or sent yet."""

    scan: Scan
    #: The names to send, and those of them that the cell cannot do without.
    roots: set[str]
    needed: set[str]
    submodules: list[str]


@dataclass
class Delivery:
    ranks: list[int]
    changes: bytes = b""
    segments: list[int] = field(default_factory=list)
    keys: Collection[Key] = ()


class Outbound:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._ever_sent: set[str] = set()
        self.modules = ModuleVariables(shared.namespace.variables)

    def find(self, names: Names) -> Inputs:
        """Raises if an input cannot be sent. One that the cell may never read gets a stand-in instead."""
        shared = self._shared
        scan = Scan(shared.table, shared.epoch(), skip=shared.behind, per_rank=shared.ledger.own)
        needed = names.reads - names.writes
        roots = names.reads | names.mentions | (names.writes - names.binds)
        with shared.pool.nodes.button.armed():
            postponed = scan.visit(sorted(needed), avoid=names.writes)
            for key, reason in scan.failures.items():
                raise NbddpError(
                    f"`{scan.path(key)}` ({type(scan.objects[key]).__name__}) cannot be pickled, so it cannot be "
                    f"sent to the ranks: {reason}. Make it inside the %%ddp cell, or keep it out of what the cell "
                    "reads."
                )
            scan.visit([*sorted(roots), *sorted(postponed, key=str)])
            self._follow_ledger(scan)
            if names.dynamic or scan.code.dynamic:
                roots.update(shared.namespace.user_names())
            if any(r.kind is Kind.OPAQUE and r.traits & Trait.OF_RANKS for r in scan.records.values()):
                roots |= self._ever_sent | shared.ledger.names  # a generator or a trainer may use any of them
            roots -= self.modules.unsendable
            scan.visit(sorted(roots))
            while more := self.modules.names(scan.modules | names.imports) - roots:
                for name in sorted(more):
                    failed = len(scan.failures)
                    scan.visit([name])
                    if len(scan.failures) > failed:
                        self.modules.unsendable.add(name)
                        return self.find(names)
                roots |= more
            self._follow_ledger(scan)
        return Inputs(scan, roots, needed, scan.submodules(names.attributes))

    def _follow_ledger(self, scan: Scan) -> None:
        """The ranks' own values, and their wrappers, may lead to objects that the notebook's do not."""
        ledger, followed = self._shared.ledger, set[Key]()
        while True:
            parted = [
                key
                for key in scan.seen - followed
                if key in ledger.own
                or (key in ledger.base and (key not in scan.records or ledger.base[key].refs != scan.records[key].refs))
            ]
            followed |= scan.seen
            more = {
                ref for key in ledger.reach(parted, EVERY) for record in ledger.variants(key) for ref in record.refs
            }
            if not (more := more - scan.seen):
                return
            scan.visit(sorted(more, key=str))

    def publish(self, inputs: Inputs) -> None:
        """Make the notebook's changes the ranks' values."""
        shared, scan = self._shared, inputs.scan
        changed = scan.changes()
        sources = [source for digest, source in scan.sources_of(changed).items() if digest not in shared.store]
        if copies := [source.blob for source in sources if not source.file]:
            largest = max(copies, key=lambda blob: blob.size)
            key = next(key for key, record in changed.items() if largest in record.blobs)
            scan.check_room(key, largest.size, sum(blob.size for blob in copies))
        shared.store.add(sources)
        ledger = shared.ledger
        # A rank's own view of memory that is about to be replaced may not fit the notebook's.
        resized = {
            key for key, r in changed.items() if any(not r.same_shell(own) for own in ledger.own.get(key, {}).values())
        }
        if resized:
            ledger.level(
                [key for key in ledger.own if _is_view(ledger.base.get(key)) and resized & set(ledger.base[key].refs)]
            )
        placed = shared.placement.for_ranks(scan, changed)
        scan.commit(changed)
        for key, record in placed.items():
            self._assign(key, reports.keep_wrappers(ledger, key, record, shared.table.entries))
        shared.placement.note(placed.values())
        self._ever_sent.update(key for key in changed if isinstance(key, str) and not key.startswith("@"))
        scan.sources.clear()

    def assign_attributes(self, key: Key, names: Collection[str]) -> None:
        if names and key in self._shared.ledger.own and key in self._shared.ledger.base:
            self._assign(key, self._shared.ledger.base[key], names)

    def _assign(self, key: Key, record: Record, attributes: Collection[str] = ()) -> None:
        ledger = self._shared.ledger
        before, owns = ledger.base.get(key), dict(ledger.own.get(key, {}))
        ledger.assign(key, record)
        for rank, own in owns.items() if before else ():
            assert before is not None
            if kept := merging.merged(before, record, own, attributes):
                ledger.set_own(key, rank, kept)
            elif lost := [item for item in merging.overwritten(before, record, own) if str(item) not in attributes]:
                self._shared.say(
                    f"the notebook changed a dict in `{[*ledger.names_reaching([key]), 'a variable'][0]}`, so "
                    f"every rank now has all of it, with rank 0's value for {', '.join(sorted(map(repr, lost))[:5])}."
                )

    def deliveries(self, inputs: Inputs, ranks: Iterable[int], whole: bool = True) -> list[Delivery]:
        """What to send to whom. With `whole`, names that are out of date there but not needed now are unbound."""
        ledger = self._shared.ledger
        ranks = list(ranks)
        refused = self._refused(inputs)
        roots = inputs.roots - refused.keys()
        everything = ledger.reach(roots, EVERY) if any(ledger.stale[rank] for rank in ranks) else set()
        alike = everything.isdisjoint(ledger.own)
        groups: dict[frozenset[tuple[Key, int]], tuple[dict[Key, Record], list[int]]] = {}
        for rank in ranks:
            keys = everything & ledger.stale[rank]
            keys &= keys if alike or not keys else ledger.reach(roots, rank)
            records = {key: record for key in keys - refused.keys() if (record := ledger.record(key, rank))}
            unbound = (ledger.stale[rank] & ledger.names) - keys if whole else set()
            signature = frozenset([*((key, id(r)) for key, r in records.items()), *((name, 0) for name in unbound)])
            groups.setdefault(signature, (records, []))[1].append(rank)
        found = []
        for signature, (records, group) in groups.items():
            changes = Changes([*records.items(), *refused.items()], submodules=inputs.submodules)
            changes.released = [key for key, record in signature if not record]
            found.append(self._pack(changes, group, records.keys()))
        ledger.mark_stale(refused.keys(), ranks)
        return found

    def _refused(self, inputs: Inputs) -> dict[Key, Record]:
        """Names whose value differed by rank in a pool of another size: there is no right value to send."""
        ledger = self._shared.ledger
        refused: dict[Key, Record] = {}
        if not any(ledger.shelved.values()):
            return refused
        needed = ledger.reach(inputs.needed, EVERY) - (inputs.roots - inputs.needed) - inputs.scan.code.writes
        for name in sorted(ledger.names & ledger.reach(inputs.roots, EVERY)):
            if ":" not in name and (size := ledger.torn(ledger.reach([name], EVERY, names=False))):
                why = (
                    f"`{name}` was made for each of {size} ranks, and the pool now has {ledger.size}. Make it "
                    f"again in a %%ddp cell, assign it in a plain cell, or go back to {size} ranks."
                )
                if name in inputs.needed and name in needed:
                    raise NbddpError(why)
                refused[name] = refusal(why)
        return refused

    def _pack(self, changes: Changes, ranks: list[int], keys: Collection[Key]) -> Delivery:
        shared, store = self._shared, self._shared.store
        if not (changes.records or changes.released or changes.submodules):
            return Delivery(ranks)
        wanted = [blob for _, record in changes.records for blob in record.blobs]
        store.snapshot(wanted)
        shared.check_available(wanted, keys)
        changes.inline = {blob.digest: store.inline[blob.digest] for blob in wanted if blob.digest in store.inline}
        changes.places = {blob.digest: store.places[blob.digest] for blob in wanted if blob.digest not in store.inline}
        changes.locations = self.modules.locations()
        changes.sources = source_texts(record for _, record in changes.records)
        segments = sorted({place.segment for place in changes.places.values()})
        store.provide(segments, shared.pool.by_node(ranks))
        shared.check_available(wanted, keys)
        return Delivery(ranks, encode_changes(changes), segments, keys)


def _is_view(record: Record | None) -> bool:
    return record is not None and record.kind in (Kind.TENSOR, Kind.VIEW)

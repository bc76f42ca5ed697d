"""Takes a cell's results from the ranks: into the ledger, into safe keeping, and into the notebook."""

from __future__ import annotations

import linecache
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.variables import reports as results
from nbddp._kernel.variables import trust
from nbddp._kernel.variables.notebook_side import Shared
from nbddp._kernel.variables.reports import Records
from nbddp._objects.patch import Patch
from nbddp._objects.scan import import_submodules
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.records import ABSENT, Changes, Key, Kind, Trait, decode_changes
from nbddp._resources import in_words
from nbddp._rules import merging
from nbddp._rules.ledger import EVERY, NOTEBOOK, Ledger


@dataclass
class Reported:
    """What the ranks changed. Ranks that said the same share one dict."""

    records: dict[int, Records] = field(default_factory=dict)
    replicas: dict[int, list[Key]] = field(default_factory=dict)
    #: What an aborted or mismatched collective has left with garbage, and how each rank's training has fared.
    spoilt: dict[int, set[Key]] = field(default_factory=dict)
    conditions: dict[int, m.Condition] = field(default_factory=dict)
    #: The keys whose value in the notebook is now another.
    renewed: set[Key] = field(default_factory=set)

    @property
    def has_shards(self) -> bool:
        return any(record.kind is Kind.SHARD for records in self.records.values() for record in records.values())

    @property
    def keys(self) -> set[Key]:
        return set().union(*{id(records): records for records in self.records.values()}.values())


class Inbound:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    def read(self, reports: Mapping[int, m.Report], lead: int) -> Reported:
        shared, reported = self._shared, Reported()
        decoded: dict[int, tuple[Changes, Records]] = {}
        for rank, report in sorted(reports.items(), key=lambda item: item[0] != lead):
            if id(report) not in decoded:
                changes = decode_changes(report.changes) if report.changes else Changes()
                decoded[id(report)] = changes, dict(changes.records)
                if shared.pool.layout and shared.pool.layout.device_of(rank) == "cpu":
                    shared.placement.from_cpu_ranks(decoded[id(report)][1])
                shared.store.inline.update(changes.inline)
                shared.ledger.unused_blobs.update(changes.inline)  # unless the ledger comes to hold them
                self._take_code(changes, rank == lead)
            changes, records = decoded[id(report)]
            first = next(iter(reported.records.values()), records)
            if keys := results.counterparts(first, records, shared.ledger) if first is not records else {}:
                shared.pool.tell([rank], m.Rename(keys))
                records = results.renamed(records, keys)
            reported.records[rank], reported.conditions[rank] = records, report.condition
            reported.replicas[rank] = [keys.get(key, key) for key in changes.replicas]
            reported.spoilt[rank] = {keys.get(key, key) for key in changes.spoilt}
            shared.ledger.mark_stale([key for key in changes.released if key in shared.ledger], [rank])
            for key, record in records.items() if rank in shared.pool.alive else ():
                for blob in record.blobs:
                    if blob.digest not in shared.store:
                        shared.store.holders.setdefault(blob.digest, {})[rank] = key
                        shared.ledger.unused_blobs.add(blob.digest)
        return reported

    @staticmethod
    def _take_code(changes: Changes, from_lead: bool) -> None:
        for file, text in changes.sources.items():
            if file not in linecache.cache:
                linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        import_submodules(changes.submodules if from_lead else ())

    def withhold(self, reported: Reported, withheld: Mapping[int, Collection[Key]]) -> None:
        """Leave these changes out of the ledger. The ranks get the earlier values back when they next need them."""
        shared = self._shared
        for rank, keys in withheld.items():
            reported.records[rank] = {key: r for key, r in reported.records[rank].items() if key not in keys}
            shared.ledger.mark_stale([key for key in keys if key in shared.ledger], [rank])
            shared.pool.tell([rank], m.Forget([key for key in keys if key not in shared.ledger]))

    def discard(self, reported: Reported, rank: int, name: str) -> Any:
        """Keep none of a run, but return one value that it made from nothing but new objects."""
        records, pending = reported.records.get(rank, {}), list[Key]([name])
        wanted: Records = {}
        try:
            while pending and name in records:
                key = pending.pop()
                wanted[key] = records[key]
                pending += records[key].refs
            return self._decode(wanted, name, {}) if wanted else None
        finally:
            self.withhold(reported, {rank: set(records) for rank, records in reported.records.items()})
            self._shared.collect()

    def merge(
        self, reported: Reported, lead: int, left_out: Collection[int], bound: Collection[str], failed: bool
    ) -> None:
        shared, ledger, entries = self._shared, self._shared.ledger, self._shared.table.entries
        self._keep_last_good(reported, lead)
        changed = reported.keys
        led = reported.records.get(lead, {}) if left_out else {}
        apart = [
            (key, r, ledger.record(key, lead), ledger.record(key, r))
            for key in ledger.own.keys() & led
            for r in left_out
        ]
        renewed = ledger.merge(reported.records, lead, left_out)
        for key, rank, before, own in apart:  # as when the notebook sets one attribute
            if before and own and (kept := merging.merged(before, led[key], own)):
                ledger.set_own(key, rank, kept)
        if lead and lead in reported.records:  # the notebook sees that rank's values, not rank 0's
            renewed |= ledger.take_from(lead, ledger.reach([*renewed, *bound], lead, names=False), everywhere=False)
        for name in ledger.own.keys() & bound if left_out and not failed else ():
            for rank in left_out:  # as an assignment would, even of the value that the lead had already
                ledger.set_own(name, rank, ledger.base.get(name, ABSENT))
        ledger.replicas.update(key for keys in reported.replicas.values() for key in keys if key in ledger)
        if failed and reported.records:
            source = trust.best(reported.conditions)
            gone = ledger.stale.keys() - shared.pool.alive
            renewed |= results.agree(ledger, source, reported.replicas[source], gone)
        reported.renewed = renewed
        shared.fall_behind(
            renewed | {key for key in changed if any(r.kind is Kind.SHARD for r in ledger.variants(key))}
        )
        for name in ledger.names - entries.keys():
            shared.table.put(name, Entry(shared.namespace.get(name), None))
        if shared.noticed and not ledger.own.keys().isdisjoint(changed):
            shared.noticed -= {
                n for n in shared.noticed if not ledger.reach([n], NOTEBOOK, names=False).isdisjoint(changed)
            }
        if copied := [key for key in renewed if key in entries and ledger.base[key].traits & Trait.COPIES]:
            shared.say(
                f"{self._shared.listed(copied)} has so many members that are also held elsewhere that they travelled "
                "as copies. Other variables that hold them have not followed what this cell changed in them."
            )

    def _keep_last_good(self, reported: Reported, lead: int) -> None:
        """An object that the notebook has, and that can no longer be pickled, keeps its last value that could."""
        ledger = self._shared.ledger
        spoilt = {
            key
            for records in reported.records.values()
            for key, record in records.items()
            if record.kind is Kind.OPAQUE
            and isinstance(key, int)
            and key in ledger.base
            and ledger.base[key].kind is not Kind.OPAQUE
        }
        for records in reported.records.values():
            for key in spoilt & records.keys():
                del records[key]
        if spoilt:
            self._shared.say(
                f"{self._shared.listed(spoilt)} could not be pickled, so the notebook lacks this cell's changes to it."
            )

    def keep(self, changed: Collection[Key], limit: int, no_return: bool) -> None:
        """Make the results safe from a crash, and bring to the notebook those that are wanted there now."""
        shared, ledger, store = self._shared, self._shared.ledger, self._shared.store
        fresh = shared.behind.intersection(changed)
        try:
            if not no_return:
                large = results.too_large(ledger, fresh, shared.table.entries, limit) if fresh else set()
                on_disk = ledger.reach(large, EVERY, names=False).intersection(changed)
                store.snapshot(wanted := shared.blobs_of(on_disk, EVERY), on_disk=True)
                store.snapshot(shared.blobs_of(set(changed) - on_disk, EVERY))
                if size := sum({blob.digest: blob.size for blob in wanted if blob.digest in store.holders}.values()):
                    shared.say(
                        f"{self._shared.listed(large)} ({in_words(size)}) could not be saved on its node "
                        f"({store.last_error}), so a crash would lose it. `%ddp pull` fetches it."
                    )
                shared.pull(fresh - large)
            shared.pull([name for name in ledger.names if ":" in name] if shared.behind else ())  # no cell names these
        finally:
            for name in sorted(key for key in shared.behind if isinstance(key, str)):
                if ledger.base[name].kind is Kind.ABSENT or ":" in name:
                    shared.pull([name])
                elif not isinstance(shared.namespace.get(name), Remote):
                    shared.stand_in(name, f"`{name}` was left on the ranks. Fetch it with `%ddp pull {name}`.")
            shared.collect()

    def per_rank(self, name: str) -> list[Any]:
        shared = self._shared
        ledger = shared.ledger
        if size := ledger.torn(ledger.reach([name], EVERY, names=False)):  # as it was at that size
            shelf, ledger = ledger.shelved[size], Ledger()
            ledger.base, ledger.own, ledger.stale = shared.ledger.base, shelf, {rank: set() for rank in range(size)}
        shared.pull([name])
        return [self._value(ledger, name, rank) for rank in ledger.stale]

    def _value(self, ledger: Ledger, name: str, rank: int) -> Any:
        """One rank's value, made of the notebook's own objects wherever that rank's are the same."""
        entries = self._shared.table.entries
        record = ledger.record(name, rank) or ABSENT
        keys = ledger.reach([name], rank, names=False)
        records: Records = {key: r for key in keys if isinstance(key, int) and (r := ledger.record(key, rank))}
        code = {key for key, r in records.items() if r.kind in (Kind.CLASS, Kind.FUNCTION) and key in entries}
        apart = {key for key in records if key not in entries or rank in ledger.own.get(key, ())} - code
        apart = {key for key in apart if key not in entries or records[key].kind is not Kind.SHARD}
        while more := {key for key, r in records.items() if key not in apart and not apart.isdisjoint(r.refs)} - code:
            apart |= more
        changed: Records = {"@value": record, **{key: records[key] for key in apart}}
        value = self._decode(changed, "@value", {key: entries[key] for key in records.keys() - apart})
        return Remote(f"`{name}` is not defined on rank {rank}") if value is UNBOUND else value

    def _decode(self, records: Records, name: str, known: Mapping[Key, Entry]) -> Any:
        """Make a value without touching the notebook's table or its variables."""
        shared = self._shared
        scratch = Table(Namespace(shared.namespace.variables), in_notebook=True)
        for key, entry in known.items():
            scratch.put(key, entry)
        wanted = [blob for record in records.values() for blob in record.blobs]
        reader = shared.store.reader(wanted)
        shared.check_available(wanted, records)
        patch = Patch(scratch, records, reader)
        patch.prepare()
        patch.finish(None)
        return scratch.namespace.get(name)


def unknown(name: str) -> NbddpError:
    return NbddpError(f"There is no variable `{name}`, in the notebook or on the ranks.")

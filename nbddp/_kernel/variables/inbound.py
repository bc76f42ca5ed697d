"""Takes a cell's results from the ranks: into the ledger, into safe keeping, and into the notebook.

Runs in the kernel. Results are copied out of the ranks' memory at once, so that a later crash loses none. Only
`--no-return` leaves them there.
"""

from __future__ import annotations

import linecache
import logging
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field

from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.scan import import_submodules
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import Entry
from nbddp._protocol import messages as m
from nbddp._protocol.records import Changes, Key, Kind, Trait, decode_changes
from nbddp._resources import in_words
from nbddp._rules import agreement, counterparts, trust, writes
from nbddp._rules.ledger import EVERY, NOTEBOOK, Records
from nbddp._usercode.tracking import Located

_log = logging.getLogger(__name__)


@dataclass
class Reported:
    """What the ranks changed, by rank. Ranks that said the same share one dict."""

    records: dict[int, Records] = field(default_factory=dict)
    replicas: dict[int, list[Key]] = field(default_factory=dict)
    #: What an aborted or mismatched collective has left with garbage, and how each rank's training has fared.
    spoilt: dict[int, set[Key]] = field(default_factory=dict)
    conditions: dict[int, m.Condition] = field(default_factory=dict)
    #: Once merged: the keys whose value in the notebook is now another.
    renewed: set[Key] = field(default_factory=set)

    @property
    def has_shards(self) -> bool:
        return any(record.kind is Kind.SHARD for records in self.records.values() for record in records.values())

    @property
    def keys(self) -> set[Key]:
        return set().union(*{id(records): records for records in self.records.values()}.values())


def read(side: NotebookSide, reports: Mapping[int, m.Report], lead: int) -> Reported:
    """Decode the reports, give the same object the same key in all, and note who has which blob."""
    reported = Reported()
    decoded: dict[int, tuple[Changes, Records]] = {}
    for rank in sorted(reports, key=lambda rank: rank != lead):
        report = reports[rank]
        if id(report) not in decoded:
            decoded[id(report)] = _decode(side, report, rank, rank == lead)
        changes, records = decoded[id(report)]
        first = next(iter(reported.records.values()), records)
        new_keys = {} if first is records else counterparts.find(first, records, side.ledger)
        if new_keys:
            side.pool.tell([rank], m.Rename(new_keys))
            records = counterparts.renamed(records, new_keys)
        reported.records[rank], reported.conditions[rank] = records, report.condition
        reported.replicas[rank] = [new_keys.get(key, key) for key in changes.replicas]
        reported.spoilt[rank] = {new_keys.get(key, key) for key in changes.spoilt}
        side.ledger.mark_stale([key for key in changes.released if key in side.ledger], [rank])
        if rank in side.pool.alive:
            side.ledger.offer_blobs(side.store.note_holder(rank, records))
        _log.debug("rank %d reports %d records, and is %s", rank, len(records), report.condition.name.lower())
    return reported


def _decode(side: NotebookSide, report: m.Report, rank: int, is_lead: bool) -> tuple[Changes, Records]:
    changes = decode_changes(report.changes) if report.changes else Changes()
    records = dict(changes.records)
    Located.add(changes.locations)
    if side.pool.layout and side.pool.layout.device_of(rank) == "cpu":
        side.placement.from_cpu_ranks(records)
    side.store.inline.update(changes.inline)
    side.ledger.offer_blobs(changes.inline)
    for file, text in changes.sources.items():  # for tracebacks and `inspect`
        linecache.cache.setdefault(file, (len(text), None, text.splitlines(keepends=True), file))
    if is_lead:
        import_submodules(changes.submodules)
    return changes, records


def withhold(side: NotebookSide, reported: Reported, withheld: Mapping[int, Collection[Key]]) -> None:
    """Leave these changes out of the ledger. The ranks get the earlier values back when they next need them."""
    for rank, keys in withheld.items():
        reported.records[rank] = {key: record for key, record in reported.records[rank].items() if key not in keys}
        side.ledger.mark_stale([key for key in keys if key in side.ledger], [rank])
        side.pool.tell([rank], m.Forget([key for key in keys if key not in side.ledger]))


def merge(
    side: NotebookSide, reported: Reported, lead: int, left_out: Collection[int], bound: Set[str], failed: bool
) -> None:
    """Put the changes in the ledger. The notebook is then behind on them."""
    ledger, entries = side.ledger, side.table.entries
    if dropped := writes.drop_unpicklable(ledger, reported.records):
        side.say(f"{side.listed(dropped)} could not be pickled, so the notebook lacks this cell's changes to it.")
    changed = reported.keys
    renewed = reported.renewed = writes.by_ranks(ledger, reported.records, lead, left_out, bound, failed)
    for keys in reported.replicas.values():
        ledger.note_replicas(keys)
    if failed and reported.records:
        source, gone = trust.best(reported.conditions), set(ledger.ranks) - side.pool.alive
        renewed |= agreement.agree(ledger, source, reported.replicas[source], gone)
    side.fall_behind(renewed.union(filter(ledger.is_sharded, changed)))  # any rank's shard is a part of the whole
    for name in ledger.names - entries.keys():  # or it would be taken for a name that the notebook has rebound
        side.table.put(name, Entry(side.namespace.get(name), None))
    side.notices.note_changes(changed)
    side.observer.doubts.drop(changed)
    if copied := [key for key in renewed if key in entries and ledger.notebook[key].traits & Trait.COPIES]:
        side.say(
            f"{side.listed(copied)} has so many members that are also held elsewhere that they travelled "
            "as copies. Other variables that hold them have not followed what this cell changed in them."
        )


def keep(side: NotebookSide, changed: Set[Key], no_return: bool) -> None:
    """Make the results safe from a crash, and bring to the notebook those that are wanted there now."""
    try:
        if not no_return:
            _save(side, changed)
        side.pull([name for name in side.ledger.names if ":" in name])  # modules' attributes, which no cell names
    finally:
        for name in sorted(key for key in side.behind if isinstance(key, str)):
            if side.ledger.notebook[name].kind is Kind.ABSENT or ":" in name:
                side.pull([name])
            elif not isinstance(side.namespace.get(name), Remote):
                side.stand_in(name, f"`{name}` was left on the ranks. Fetch it with `%ddp pull {name}`.")
        side.collect()
    side.store.compact()


def _save(side: NotebookSide, changed: Set[Key]) -> None:
    """Large results go to their node's disk, and the rest to the notebook."""
    ledger, store = side.ledger, side.store
    fresh = side.behind & changed
    large = _too_large(side, fresh)
    on_disk = ledger.reach(large, EVERY, names=False) & changed
    for_disk = ledger.blobs_of(on_disk, EVERY)
    store.snapshot(for_disk, on_disk=True)
    store.snapshot(ledger.blobs_of(changed - on_disk, EVERY))
    if unsaved := sum(blob.size for blob in set(for_disk) if blob.digest in store.holders):
        side.say(
            f"{side.listed(large)} ({in_words(unsaved)}) could not be saved on its node "
            f"({store.last_error}), so a crash would lose it. `%ddp pull` fetches it."
        )
    side.pull(fresh - large)


def _too_large(side: NotebookSide, fresh: set[Key]) -> set[Key]:
    """Those of the keys that belong only to variables above `max_return_bytes`."""
    ledger, limit = side.ledger, side.pool.settings.max_return_bytes

    def fits(keys: set[Key]) -> bool:
        wanted = {key for key in keys if key in fresh or key not in side.table.entries}
        sharded = {key for key in ledger.per_rank & wanted if ledger.is_sharded(key)}
        blobs = ledger.blobs_of(wanted - sharded, NOTEBOOK) + ledger.blobs_of(sharded, EVERY)
        return sum(blob.size for blob in blobs) <= limit

    if fits(ledger.reach(fresh, NOTEBOOK, names=False)):
        return set()
    large: set[Key] = set()
    small: set[Key] = set()
    for name in ledger.names:
        keys = ledger.reach([name], NOTEBOOK, names=False)
        (small if fits(keys) else large).update(keys)
    return (large - small) & fresh

"""The variables of one map: the notebook's values out to any rank, item by item, and copies of the results back.

Runs in the kernel. A call sees what the notebook sees, so these are the records of the notebook's own scan, and not the
ledger's, which have the ranks' wrappers and shards. Nothing that a call does reaches the ledger.
"""

from __future__ import annotations

import linecache
import logging
import pickle
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

import msgspec

from nbddp._errors import NbddpError
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._kernel.variables.outbound import Delivery, Inputs, Outbound
from nbddp._objects.buffers.blobs import Reader
from nbddp._objects.names import Names
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import PROVIDED, Namespace, Table
from nbddp._protocol.channel import File
from nbddp._protocol.records import RESULT, Changes, Key, Kind, Record, Trait, decode_changes
from nbddp._rules.deliveries import refusal
from nbddp._rules.ledger import EVERY, Records
from nbddp._usercode.tracking import Located

_log = logging.getLogger(__name__)


class MapTrip:
    def __init__(self, side: NotebookSide, outbound: Outbound) -> None:
        self._side, self._outbound = side, outbound
        self._records: Records = {}
        self._common: set[Key] = set()
        self._submodules: list[str] = []
        #: Stand for the blobs that only this map needs.
        self._held: list[Record] = []
        #: The classes and functions that a result may refer to.
        self._code = Table(side.namespace, in_notebook=True)

    def load(self, inputs: Inputs, items: Sequence[str]) -> None:
        """Put the data on every node. `inputs` must be published, and `items` are the names among them of the items."""
        side, store = self._side, self._side.store
        if store.holders:  # a call may crash its rank, and a busy rank cannot hand over what it holds
            store.snapshot(side.ledger.blobs_of(side.ledger, EVERY), on_disk=True)
        self._take(inputs)
        self._submodules = inputs.submodules
        self._common = self._reach(inputs.roots.difference(items), ())
        # What several items share, as the slices of one tensor do, is made only once too.
        seen: set[Key] = set()
        for name in items:
            own = self._reach([name], self._common)
            self._common |= self._reach(own & seen, self._common)
            seen |= own
        digests = {blob.digest for record in self._records.values() for blob in record.blobs}
        segments = {store.places[digest].segment for digest in digests if digest in store.places}
        store.provide(segments, side.pool.by_node(side.pool.ranks))

    def close(self) -> None:
        self._side.ledger.release(self._held)
        self._held = []
        self._side.collect()

    def common(self, rank: int) -> Delivery:
        return self._delivery(self._common, rank, self._submodules)

    def item(self, name: str, rank: int) -> Delivery:
        return self._delivery(self._reach([name], self._common), rank, [])

    def supply(self, names: Collection[str], rank: int) -> Delivery:
        """More variables for one call, which did not seem to read them."""
        wanted = set(names) - set(PROVIDED)
        try:
            inputs = self._outbound.find(Names(mentions=wanted))
            if not (self._side.store.holders or inputs.scan.seen & self._side.behind):
                self._outbound.publish(inputs)
                self._take(inputs)
                return self._delivery(self._reach(wanted, self._common), rank, [])
        except NbddpError:  # the rank raises NameError, in the user's own code
            _log.debug("rank %d could not be sent more variables", rank, exc_info=True)
        return Delivery([rank])

    def first_segment(self) -> int:
        return self._side.store.fresh_numbers()

    def result(self, data: bytes, files: Mapping[int, File]) -> tuple[object, list[str]]:
        """The value that a call returned, and a few words on each part of it that could not be pickled."""
        changes = decode_changes(data)
        for file, text in changes.sources.items():
            linecache.cache.setdefault(file, (len(text), None, text.splitlines(keepends=True), file))
        Located.add(changes.locations)
        records, missing = dict(changes.records), []
        table = Table(Namespace(self._side.namespace.variables), in_notebook=True)
        for key, record in changes.records:
            for ref in self._code.entries.keys() & record.refs:
                table.put(ref, self._code.entries[ref])
            if record.kind is Kind.OPAQUE:
                path, type_name, reason = pickle.loads(record.data)
                missing.append(f"`{path}` ({type_name}) cannot be pickled ({reason})")
                records[key] = refusal(f"{missing[-1]}, so it did not come back from nbddp.map.")
        patch = Patch(table, records, Reader(changes.inline, changes.places, files))
        patch.prepare()
        patch.finish(None)
        return table.namespace.get(RESULT), missing

    def _take(self, inputs: Inputs) -> None:
        side = self._side
        records = {key: record for key, record in inputs.scan.records.items() if key not in self._records}
        # What the ranks made is stored as they encoded it, which is not always as the notebook does.
        unstored = [key for key, record in records.items() if any(b.digest not in side.store for b in record.blobs)]
        scan = Scan(side.table, next(side.epochs), per_rank=side.ledger.per_rank)
        scan.visit(unstored, only=set(unstored))
        side.store.add(scan.sources_of(scan.records).values())
        records |= scan.records
        self._held.append(Record(Kind.ABSENT, blobs=tuple(b for record in records.values() for b in record.blobs)))
        side.ledger.hold(self._held[-1:])
        for key, record in records.items():
            on_ranks = side.ledger.notebook.get(key)
            if on_ranks and on_ranks.traits & Trait.GPU and record.kind in (Kind.TENSOR, Kind.STORAGE):
                record = msgspec.structs.replace(record, traits=record.traits | Trait.GPU)
            if record.kind in (Kind.CLASS, Kind.FUNCTION) and key in side.table.entries:
                self._code.put(key, side.table.entries[key])
            if record.kind is not Kind.ABSENT:
                self._records[key] = record

    def _reach(self, roots: Iterable[Key], but: Container[Key]) -> set[Key]:
        found: set[Key] = set()
        pending = list(roots)
        while pending:
            key = pending.pop()
            if key in self._records and key not in found and key not in but:
                found.add(key)
                pending += self._records[key].refs
        return found

    def _delivery(self, keys: Collection[Key], rank: int, submodules: list[str]) -> Delivery:
        changes = Changes([(key, self._records[key]) for key in keys], submodules=submodules)
        return self._outbound.pack(changes, [rank], keys)

"""Gets a cell's inputs to the ranks: finds what the notebook has changed, then what each rank lacks.

Runs in the kernel. Until `publish`, nothing has changed on either side, so a refusal or a stop costs nothing.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Set
from dataclasses import dataclass, field

from nbddp._errors import NbddpError
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._kernel.variables.unnamed import Unnamed
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.names import QUERY_VARIABLE, Names
from nbddp._objects.scan import Scan, source_texts
from nbddp._process_state.libraries import Libraries
from nbddp._process_state.libraries.following import PREFIX
from nbddp._protocol.records import Changes, Key, Kind, Trait, encode_changes
from nbddp._rules import deliveries, writes
from nbddp._rules.ledger import EVERY
from nbddp._usercode.module_variables import ModuleVariables

_log = logging.getLogger(__name__)


@dataclass
class Inputs:
    """What a cell reaches in the notebook."""

    #: What the cell's own code does.
    names: Names
    scan: Scan
    #: The names to send, and those of them that the cell cannot do without.
    roots: set[str]
    needed: set[str]
    submodules: list[str]
    #: Names that it does not reach, and whose value on the ranks may be out of date.
    doubtful: set[str]

    @property
    def code(self) -> Names:
        """What the notebook's functions and classes that it reaches do."""
        return self.scan.code


@dataclass
class Delivery:
    ranks: list[int]
    changes: bytes = b""
    segments: list[int] = field(default_factory=list)
    keys: Collection[Key] = ()


def _refusal(scan: Scan, name: str) -> str:
    """Why a part of the variable cannot be pickled, if so. A scan cannot take back what it has met, so begin again."""
    failed = len(scan.failures)
    scan.visit([name])
    return next(itertools.islice(scan.failures.values(), failed, None), "")


class Outbound:
    def __init__(self, side: NotebookSide) -> None:
        self._side, self._ledger = side, side.ledger
        self._ever_sent: set[str] = set()
        self.unnamed = Unnamed(side)
        self.modules = ModuleVariables(side.namespace.variables)
        self.libraries = Libraries(side.namespace)

    @collector_paused()
    def find(self, names: Names) -> Inputs:
        """Raises if an input cannot be sent. One that the cell may never read gets a stand-in instead."""
        side = self._side
        changes = self.libraries.names()
        if undone := {name for name in self._ledger.names if name.startswith(PREFIX)} - changes.keys():
            side.forget(undone)
        scan = Scan(side.table, next(side.epochs), skip=side.behind, per_rank=self._ledger.per_rank)
        needed, followed = names.reads - names.writes, set[Key]()
        roots = names.reads | names.mentions | (names.writes - names.binds)
        with side.pool.nodes.button.armed():
            postponed = scan.visit(sorted(needed), avoid=names.writes)
            for key, reason in scan.failures.items():
                raise NbddpError(
                    f"`{scan.path(key)}` ({type(scan.objects[key]).__name__}) cannot be pickled, so it cannot be "
                    f"sent to the ranks: {reason}. Make it inside the %%ddp cell, or keep it out of what the cell "
                    "reads."
                )
            scan.visit([*sorted(roots), *sorted(postponed, key=str)])
            self._follow_ledger(scan, followed)
            if names.dynamic or scan.code.dynamic:
                roots.update(side.namespace.user_names())
            if any(r.kind is Kind.OPAQUE and r.traits & Trait.OF_RANKS for r in scan.records.values()):
                roots |= self._ever_sent | self._ledger.names  # a generator or a trainer may use any of them
            if not {"query", "eval"}.isdisjoint(names.attributes | scan.code.attributes):  # `df.query(condition)`
                texts = (side.namespace.get(name) for name in roots | scan.code.reads)
                roots.update(name for text in texts if type(text) is str for name in QUERY_VARIABLE.findall(text))
            if "ops" in names.attributes | scan.code.attributes:  # `torch.ops.mine.op`, which its variable defines
                held = side.namespace.user_names()
                roots.update(name for name in held if type(side.namespace.get(name)).__name__ == "CustomOpDef")
            also, doubtful = self.unnamed.sort_out(scan.seen)
            roots = (roots | also) - self.modules.unsendable
            scan.visit(sorted(roots))
            for name, place in changes.items():
                if self.modules.was_assigned(place):  # then it goes both ways, as a module's variable
                    continue
                if reason := _refusal(scan, name):
                    if notice := self.libraries.give_up(name, reason):
                        side.say(notice)
                    return self.find(names)
                roots.add(name)
            while of_modules := self.modules.names(scan.modules | names.imports) - roots:
                for name in sorted(of_modules):
                    if _refusal(scan, name):
                        self.modules.unsendable.add(name)
                        return self.find(names)
                roots |= of_modules
            self._follow_ledger(scan, followed)
        return Inputs(names, scan, roots, needed, scan.submodules(names.attributes), doubtful - scan.seen)

    def _follow_ledger(self, scan: Scan, followed: set[Key]) -> None:
        """The ranks' own values, and their wrappers, may lead to objects that the notebook's do not."""
        ledger, known, found = self._ledger, self._ledger.notebook.get, scan.records.get
        while True:
            met = scan.seen - followed
            followed |= met
            others = [key for key in met if (old := known(key)) and not ((new := found(key)) and new.refs == old.refs)]
            on_ranks = ledger.reach([*others, *(met & ledger.per_rank)], EVERY)
            unseen = {ref for key in on_ranks for record in ledger.variants(key) for ref in record.refs} - scan.seen
            if not unseen:
                return
            scan.visit(sorted(unseen, key=str))

    @collector_paused()
    def publish(self, inputs: Inputs) -> None:
        """Make the notebook's changes the ranks' values."""
        side, scan = self._side, inputs.scan
        changed = scan.changes()
        sources = [source for digest, source in scan.sources_of(changed).items() if digest not in side.store]
        copies = [source.blob for source in sources if not source.file]
        size = sum(blob.size for blob in copies)
        _log.debug("the notebook has changed %d of %d records; %d bytes to copy", len(changed), len(scan.seen), size)
        if copies:
            largest = max(copies, key=lambda blob: blob.size)
            scan.check_room(next(key for key in changed if largest in changed[key].blobs), largest.size, size)
        side.store.add(sources)
        placed = side.placement.for_ranks(scan, changed)
        scan.commit(changed)
        writes.by_notebook(self._ledger, placed, side.table.entries, side.say)
        side.placement.note(placed.values())
        self._ledger.mark_stale(inputs.doubtful & self._ledger.names)
        self.unnamed.note_ddp_cell(inputs.names, inputs.code)
        self._ever_sent.update(key for key in changed if isinstance(key, str) and not key.startswith("@"))
        scan.sources.clear()

    def deliveries(self, inputs: Inputs, ranks: list[int], unbind: bool, leave: Set[Key]) -> list[Delivery]:
        """What to send to whom. `unbind` and `leave` are as for `parcels`."""
        refused = deliveries.refused(self._ledger, inputs.roots, inputs.needed - inputs.code.writes)
        found = []
        roots = inputs.roots - refused.keys()
        for parcel in deliveries.parcels(self._ledger, roots, ranks, unbind, leave | refused.keys()):
            changes = Changes([*parcel.records.items(), *refused.items()], submodules=inputs.submodules)
            changes.released, changes.needed = parcel.outdated, sorted(inputs.needed)
            found.append(self.pack(changes, parcel.ranks, parcel.records.keys()))
        self._ledger.mark_stale(refused.keys(), ranks)
        return found

    def pack(self, changes: Changes, ranks: list[int], keys: Collection[Key]) -> Delivery:
        side, store = self._side, self._side.store
        if not (changes.records or changes.released or changes.submodules):
            return Delivery(ranks)
        wanted = [blob for _, record in changes.records for blob in record.blobs]
        store.snapshot(wanted)
        side.check_available(wanted, keys)
        changes.inline = {blob.digest: store.inline[blob.digest] for blob in wanted if blob.digest in store.inline}
        changes.places = {blob.digest: store.places[blob.digest] for blob in wanted if blob.digest not in store.inline}
        changes.locations = self.modules.locations()
        changes.sources = source_texts(record for _, record in changes.records)
        segments = sorted({place.segment for place in changes.places.values()})
        _log.debug("ranks %s lack %d records, in %d segments", ranks, len(changes.records), len(segments))
        store.provide(segments, side.pool.by_node(ranks))
        side.check_available(wanted, keys)  # a node may have been lost meanwhile
        return Delivery(ranks, encode_changes(changes), segments, keys)

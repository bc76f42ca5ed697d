"""One rank plays the notebook for some others, for a turn. Runs in each of an exported script's processes.

A turn is the plain cells between two `%%ddp` cells, or one `--on` cell. The leader holds the ledger, as the kernel
would, and `_rules` says what its writes mean for each follower. Unlike a kernel it has never sent them anything: all
have built their own objects. So all scan, equal paths give equal keys, and only what differs is sent.

Invariants:
- Every rank makes the same calls, in the same order. Only followers are changed.
- A difference in a variable that is *older* than the turn is that rank's own value. In any other, the leader wins.
- The tables hold objects strongly, so a `Turn` is dropped when it ends, and keeps nothing alive during training.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nbddp import _host
from nbddp._export.runtime import scanning, unseen_writes
from nbddp._export.runtime.follower import Follower, is_spare
from nbddp._export.runtime.group import Group
from nbddp._objects.scan import Scan
from nbddp._objects.table import Namespace, Table
from nbddp._protocol.records import Key, Kind
from nbddp._rules import writes
from nbddp._rules.deliveries import refusal
from nbddp._rules.ledger import NOTEBOOK, Ledger, Records
from nbddp._rules.observed import Observer

_log = logging.getLogger(__name__)


class Turn:
    def __init__(self, namespace: dict[str, Any], group: Group, leader: int, followers: Collection[int]) -> None:
        self._namespace, self._group, self._leader, self._followers = namespace, group, leader, followers
        self._leads, self._follows = group.rank == leader, group.rank in followers
        self._table = Table(Namespace(namespace), in_notebook=False)
        self._follower = Follower(self._table)
        self._ledger = Ledger()
        self._ledger.resize(group.size)
        self._observer = Observer(self._table, self._ledger, self._ledger.level, _host.current.notice)
        self._epochs = itertools.count(1)
        #: The variables that the turn has used or bound.
        self.names: set[str] = set()
        self._leaders_alone: set[str] = set()
        #: The older classes and functions. Were they not paired, a follower would get instances of a copy.
        self._definitions: set[str] | None = None
        #: The leader may have values that the followers have not been lent.
        self._ahead = False

    def bound(self, names: Iterable[str], *, by_all: bool) -> None:
        """A cell has bound these. Unless it was run `by_all`, a follower's objects of those names are other ones."""
        new = set(names) - self.names - self._table.entries.keys()
        self.names |= new
        if not by_all:
            self._leaders_alone |= new
            self._ahead = True

    def wrote(self, paths: Iterable[str]) -> None:
        """While `watching`: these writes may have left no trace. This needs no other rank."""
        if self._leads and self._ledger.per_rank:
            for path in paths:
                unseen_writes.tell(self._observer, path)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a cell that the leader runs for the others. What it writes is known to the ledger afterwards."""
        if self._leads and self._ledger.per_rank:
            self._observer.watch(self._ledger.notebook)
        try:
            yield
        finally:
            self._observer.settle()

    def use(self, older: Collection[str], *, lend: bool) -> None:
        """Before a cell, which uses these too. With `lend`, followers have the leader's values until the turn ends."""
        new = set(older)
        if self._followers and self._definitions is None:
            self._definitions = self._group.common(scanning.definitions(self._namespace))
            new |= self._definitions
        if self._followers and (new or (lend and self._ahead)):
            with scanning.as_rank(self._group.device):
                scan = self._compare(new)
                if lend:
                    self._send(scan, self._follower.borrow(scan.sources) if self._follows else {})
            self._ahead = not lend
        self.names.update(older)

    def end(self) -> None:
        """Leave the followers with what the leader has made or changed, and their own values for the rest."""
        if not (self._followers and (self.names or self._definitions)):
            return
        with scanning.as_rank(self._group.device):
            scan = self._compare(())
            by_rank: list[Records] = [{} for _ in range(self._group.size)]
            for key in self._ledger.per_rank:
                for rank, record in self._ledger.own_records(key).items():
                    by_rank[rank][key] = record
            own = self._group.scatter(by_rank, self._leader)
            self._send(scan, self._follower.give_back(own) if self._follows else {})

    def _compare(self, older: Collection[str]) -> Scan:
        """Scan on every rank, and bring the ledger up to date."""
        group = self._group
        scan, older_keys = self._scan(older)
        changed: Records = {}
        if self._leads:
            # A new name is sent even if it is unbound: then the followers' is to go too.
            changed = {key: record for key, record in scan.records.items() if key not in self._table.entries}
            changed |= scan.changes()
            scan.commit(scan.records)
        changed = group.broadcast(changed, self._leader)
        own = self._follower.compare(scan, changed, older_keys) if self._follows else {}
        own_by_rank = group.gather_on(own, self._leader) if older else []
        if self._leads:
            _log.debug("scanned %d records of %s; %d are new or changed", len(scan.records), self.names, len(changed))
            writes.by_notebook(self._ledger, changed, self._table.entries, _host.current.notice)
            self._level_bulk_around(changed.keys() - older_keys)
            for rank, records in enumerate(own_by_rank):
                for key, record in records.items():
                    self._ledger.set_own(key, rank, record)
        return scan

    def _scan(self, older: Collection[str]) -> tuple[Scan, set[Key]]:
        """Also returns the keys that only the `older` names lead to."""
        names = self.names | {key for key in self._table.entries if isinstance(key, str)}
        wanted = names.union(older)
        # In the order in which the leader first bound them, so that an object comes before its aliases.
        bound = self._group.broadcast([name for name in self._namespace if name in wanted], self._leader)
        in_order = [*bound, *sorted(wanted.difference(bound))]
        if not self._leads:
            names -= self._leaders_alone
        scan = Scan(self._table, next(self._epochs))
        if not (self._leads or self._follows):
            return scan, set()
        known = [key for key in self._table.entries if isinstance(key, int) and not is_spare(key)]
        scanning.visit(scan, dict.fromkeys(name for name in in_order if name in names), known)
        of_this_turn = set(scan.records)
        scanning.visit(scan, dict.fromkeys(name for name in in_order if name in older))
        scanning.ignore_new_aliases(scan, self._ledger.per_rank if self._leads else self._follower.own_keys)
        scanning.mark_read_only(scan)
        scanning.leave_unpicklable(scan)
        return scan, scan.records.keys() - of_this_turn

    def _level_bulk_around(self, changed: set[Key]) -> None:
        """A member of a bulk container has a record only where something else holds it too.

        So a change to one that only the leader has an alias of is, to a follower, a change to the container.
        """
        ledger = self._ledger
        bulk = [key for key in ledger.per_rank & ledger.notebook.keys() if ledger.notebook[key].kind is Kind.BULK]
        for key in bulk:
            members = ledger.reach([key], NOTEBOOK, names=False) & changed
            if members and any(members - ledger.reach([key], rank, names=False) for rank in ledger.own_records(key)):
                ledger.level([key])

    def _send(self, scan: Scan, lacking: Records) -> None:
        """Patch each follower with the records that it lacks. The leader sends the bytes that one has no copy of."""
        wanted = {blob.digest for record in lacking.values() for blob in record.blobs}
        contents = self._follower.blobs_at_hand(wanted, scan.sources)
        asked = set().union(*self._group.gather_on(wanted - contents.keys(), self._leader))
        sent = ((digest, scan.sources[digest].chunks()) for digest in asked & scan.sources.keys())
        contents |= self._group.broadcast_blobs(sent, self._leader)
        if lacking:
            _log.debug("patching %d records, with %d bytes", len(lacking), sum(map(len, contents.values())))
            why = f"This value exists only on rank {self._leader}, and cannot be pickled. Create it in a %%ddp cell."
            stand_ins = {key: refusal(why) for key, record in lacking.items() if record.kind is Kind.OPAQUE}
            self._follower.patch(lacking | stand_ins, contents)

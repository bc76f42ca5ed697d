"""Keeps the notebook's object table, the ledger and the blob store in step with each other. Runs in the kernel.

The notebook may be *behind* the ledger on some keys, when results were left on the ranks. Those keys are skipped by
its scans, and pulled before a plain cell can read them. What is lost with a rank is named, never passed off as current.
"""

from __future__ import annotations

import functools
import itertools
import logging
import sys
from collections.abc import Collection, Iterable
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.variables.blob_store import Store
from nbddp._kernel.variables.gpu_placement import Placement
from nbddp._kernel.variables.notices import Notices
from nbddp._objects.buffers.blobs import Reader
from nbddp._objects.patch import Patch
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.records import Blob, Key, Kind, Record
from nbddp._rules.deliveries import refusal
from nbddp._rules.ledger import EVERY, NOTEBOOK, Ledger
from nbddp._rules.observed import Observer

_log = logging.getLogger(__name__)


class NotebookSide:
    def __init__(self, namespace: Namespace, pool: Pool) -> None:
        self.namespace, self.pool, self.say = namespace, pool, pool.nodes.say
        self.table = Table(namespace, in_notebook=True)
        self.ledger = Ledger()
        self.store = Store(pool)
        self.placement = Placement(self.table, self.ledger)
        self.notices = Notices(self.ledger, self.say)
        self.observer = Observer(self.table, self.ledger, self.forget, self.say)
        self.behind: set[Key] = set()
        self.epochs = itertools.count(1 << 62)  # far from the ranks' own
        self._may_have_lost = False
        pool.on_rank_lost.append(self._lose)

    def _lose(self, rank: int) -> None:
        self.ledger.lose(rank)
        self.store.lose(rank)
        self._may_have_lost = True

    def listed(self, keys: Collection[Key]) -> str:
        """The user's variables that lead to these, for a notice."""
        return quoted(name for name in self.ledger.names_reaching(keys) if not name.startswith("@")) or "a value"

    def forget(self, names: Collection[str]) -> None:
        """The ranks' values of these are dropped, and they are sent the notebook's when they next need them."""
        for name in names:
            self.ledger.forget(name)
        self.behind.difference_update(names)
        self.notices.forget(names)
        self.table.drop(names)
        self.collect(names)

    def collect(self, also: Collection[Key] = ()) -> None:
        """Free, here and on the ranks, the objects that no variable leads to any more."""
        garbage = self.ledger.collect(_StillWanted(self))
        self.table.drop(garbage)
        if garbage or also:
            self.pool.tell(self.pool.alive, m.Forget([*also, *garbage]))
        self.store.release(self.ledger.collect_blobs())

    def send_again(self, keys: Iterable[Key]) -> None:
        """Have the next scan take the notebook's own values of these for changes."""
        for key in self.table.entries.keys() & keys:
            self.table.entries[key].record = None

    def fall_behind(self, keys: Iterable[Key]) -> None:
        """The ledger has newer values of these. An object that the notebook lacks is made when a holder is pulled."""
        self.behind.update(key for key in keys if isinstance(key, str) or key in self.table.entries)

    def stand_in(self, name: str, why: str) -> None:
        """Bind a name to something that cannot be mistaken for its value."""
        remote = Remote(why)
        self.namespace.set(name, remote)
        self.table.put(name, Entry(remote, self.ledger.notebook.get(name)))

    def pull(self, roots: Iterable[Key]) -> None:
        """Bring the notebook up to date on what these keys lead to. If it is stopped, nothing has changed."""
        ledger = self.ledger
        reached = ledger.reach(roots, NOTEBOOK, names=False) if self.behind else set()
        keys = reached & self.behind
        if not keys:
            return
        needed = [key for key in reached if key in keys or key not in self.table.entries]
        sharded = {key for key in needed if key in ledger.per_rank and ledger.is_sharded(key)}
        _log.debug("pulling %d records, of which %d are sharded", len(needed), len(sharded))
        reader = self.reader(ledger.blobs_of(needed, NOTEBOOK) + ledger.blobs_of(sharded, EVERY), keys)
        changed = {key: self._a_shard(key) if key in sharded else ledger.notebook[key] for key in keys}
        patch = Patch(self.table, changed, reader, ledger.notebook.__getitem__, ledger.variants, self.say)
        self.placement.keep_in_notebook(patch)
        with self.pool.nodes.button.armed():
            patch.prepare()
        patch.finish(next(self.epochs))
        if self.pool.layout and self.pool.layout.devices[0] == "cpu":
            self.placement.made_on_cpu_ranks(patch.records)
        self.placement.note(patch.records.values())
        self.behind -= keys
        for key, error in patch.failures.items():
            names = quoted(ledger.names_reaching([key])) or "a value"
            self.say(f"the notebook's {names} lacks a change that the ranks made: {type(error).__name__}: {error}")

    def _a_shard(self, key: Key) -> Record:
        return next(record for record in self.ledger.variants(key) if record.kind is Kind.SHARD)

    def reader(self, wanted: Collection[Blob], keys: Collection[Key]) -> Reader:
        """Bring the blobs of these keys to the kernel, or raise."""
        reader = self.store.reader(wanted)
        self.check_available(wanted, keys)
        return reader

    def check_available(self, wanted: Iterable[Blob], keys: Collection[Key]) -> None:
        if all(blob.digest in self.store for blob in wanted):
            return
        if lost := self.write_off():
            raise NbddpError(lost)
        names = quoted(self.ledger.names_reaching(keys))
        raise NbddpError(f"{names} could not be fetched from the ranks: {self.store.last_error or 'try again'}")

    def write_off(self) -> str:
        """Give up the results whose only copy was on a rank that is gone. Returns a sentence that names them."""
        ledger = self.ledger
        gone = set(filter(self.store.is_lost, ledger.blobs)) if self._may_have_lost else set()
        self._may_have_lost = False
        if not gone:
            return ""
        lost: set[str] = set()
        for rank in (NOTEBOOK, *ledger.ranks):
            keys = {key for key in ledger if any(blob.digest in gone for blob in ledger.blobs_of([key], rank))}
            for name in ledger.names_reaching(keys, rank):
                lost.add(name)
                why = f"`{name}` was left on the ranks, and was lost with them. Compute it again."
                if rank == NOTEBOOK or any(map(ledger.is_sharded, keys)):
                    self._revert(name, why)
                else:
                    ledger.set_own(name, rank, refusal(why))
        if not lost:
            return ""
        self.collect()
        return (
            f"What had been left on the ranks of {quoted(sorted(lost))} was lost with them. "
            "Where the notebook had an earlier value, it has that still."
        )

    def _revert(self, name: str, why: str) -> None:
        keys = self.ledger.reach([name], NOTEBOOK, names=False) & self.behind
        self.behind -= keys
        self.send_again(keys)
        value = self.namespace.get(name)
        if isinstance(value, Remote) or value is UNBOUND:
            self.namespace.set(name, Remote(why))
        self.forget([name])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class _StillWanted:
    """Objects that no shared name leads to, but that the notebook has bound under a new one or has yet to patch."""

    def __init__(self, side: NotebookSide) -> None:
        self._side = side

    @functools.cached_property
    def _bound(self) -> set[int]:
        namespace = self._side.namespace
        return {id(namespace.variables[name]) for name in set(namespace.user_names()) - self._side.ledger.names}

    def __contains__(self, key: Any) -> bool:
        side, ledger = self._side, self._side.ledger
        if key in side.behind:
            return True
        entry = side.table.entries.get(key)
        if entry is None or sys.getrefcount(entry.obj) <= 2:  # the entry's reference, and the argument
            return False
        if id(entry.obj) in self._bound:
            return True
        # `loader = DataLoader(shard); del shard` must leave each rank its own shard.
        return not ledger.is_held(key) and not ledger.reach([key], EVERY, names=False).isdisjoint(ledger.per_rank)

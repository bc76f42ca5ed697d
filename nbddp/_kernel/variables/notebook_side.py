"""The notebook's side of the shared variables: its object table, the ledger of the ranks' values, and the blobs.

The notebook may be *behind* the ledger on some keys, when results were left on the ranks. Those keys are skipped by
its scans, and pulled before a plain cell can read them.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
from collections.abc import Collection, Iterable
from typing import Any

import xxhash

from nbddp._errors import NbddpError
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.variables import reports
from nbddp._kernel.variables.blob_store import Store
from nbddp._kernel.variables.gpu_placement import Placement
from nbddp._objects.patch import Patch
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Entry, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.records import ABSENT, Blob, Key, Kind, Record, Trait
from nbddp._rules.ledger import EVERY, NOTEBOOK, Ledger


class Shared:
    def __init__(self, namespace: Namespace, pool: Pool) -> None:
        self.namespace, self.pool, self.say = namespace, pool, pool.nodes.say
        self.table = Table(namespace, in_notebook=True)
        self.ledger = Ledger()
        self.store = Store(pool)
        self.placement = Placement(self.table, self.ledger)
        self.behind: set[Key] = set()
        #: The names whose difference by rank the user has been told of.
        self.noticed: set[str] = set()
        #: The models whose replicas the user has been told are apart.
        self.diverged: set[str] = set()
        #: Names that a pool of one rank worked out from its rank or its size.
        self.made_alone: set[str] = set()
        self._epochs = itertools.count(1 << 62)  # far from the ranks' own
        self._may_have_lost = False
        pool.on_rank_lost += [self.ledger.lose, self.store.lose, lambda rank: setattr(self, "_may_have_lost", True)]

    def listed(self, keys: Collection[Key]) -> str:
        return ", ".join(f"`{n}`" for n in self.ledger.names_reaching(keys) if n[0] != "@") or "a value"

    def epoch(self) -> int:
        return next(self._epochs)

    def blobs_of(self, keys: Iterable[Key], rank: int) -> list[Blob]:
        ledger = self.ledger
        records = (r for key in keys for r in (ledger.variants(key) if rank == EVERY else [ledger.record(key, rank)]))
        return [blob for record in records if record for blob in record.blobs]

    def notice_rebinding(self) -> None:
        """A name that the notebook has assigned or deleted is no longer the ranks' own, and their copy is freed."""
        self.pool.nodes.catch_up()
        entries = self.table.entries
        self.forget([n for n in self.ledger.names if n not in entries or self.namespace.get(n) is not entries[n].obj])

    def forget(self, names: Collection[str]) -> None:
        for name in names:
            self.ledger.forget(name)
        self.behind.difference_update(names)
        self.noticed.difference_update(names)
        self.diverged.difference_update(names)
        self.made_alone.difference_update(names)
        self.table.drop(names)
        self.collect(names)

    def collect(self, also: Collection[Key] = ()) -> None:
        """Free, here and on the ranks, the objects that no variable leads to any more."""
        garbage = self.ledger.collect(_StillWanted(self))
        self.table.drop(garbage)
        if garbage or also:
            self.pool.tell(self.pool.alive, m.Forget([*also, *garbage]))
        self.store.release(self.ledger.unused_blobs - self.ledger.blobs.keys())
        self.ledger.unused_blobs.clear()

    def fall_behind(self, keys: Iterable[Key]) -> None:
        """The ledger has newer values of these. An object that the notebook lacks is made when a holder is pulled."""
        self.behind.update(key for key in keys if isinstance(key, str) or key in self.table.entries)

    def stand_in(self, name: str, why: str) -> None:
        """Bind a name to something that cannot be mistaken for its value."""
        self.namespace.set(name, remote := Remote(why))
        self.table.put(name, Entry(remote, self.ledger.base.get(name)))

    def pull(self, roots: Iterable[Key]) -> None:
        """Bring the notebook up to date on what these keys lead to."""
        ledger, entries = self.ledger, self.table.entries
        reached = ledger.reach(roots, NOTEBOOK, names=False) if self.behind else set()
        if not (keys := reached & self.behind):
            return
        needed = [key for key in reached if key in keys or key not in entries]
        sharded = [
            key for key in needed if key in ledger.own and any(r.kind is Kind.SHARD for r in ledger.variants(key))
        ]
        wanted = self.blobs_of(needed, NOTEBOOK) + self.blobs_of(sharded, EVERY)
        reader = self.store.reader(wanted)
        self.check_available(wanted, keys)
        changed = {key: _as_shard(ledger, key) if key in sharded else ledger.base[key] for key in keys}
        patch = Patch(self.table, changed, reader, ledger.base.__getitem__, ledger.variants)
        self.placement.keep_in_notebook(patch)
        with self.pool.nodes.button.armed():
            patch.prepare()
        patch.finish(self.epoch())
        if self.pool.layout and self.pool.layout.devices[0] == "cpu":
            self.placement.made_on_cpu_ranks(patch.records)
        self.placement.note(patch.records.values())
        self.behind -= keys
        for key, error in patch.failures.items():
            names = ", ".join(f"`{name}`" for name in ledger.names_reaching([key])) or "a value"
            self.say(f"the notebook's {names} lacks a change that the ranks made: {type(error).__name__}: {error}")

    def check_available(self, wanted: Iterable[Blob], keys: Collection[Key]) -> None:
        if any(blob.digest not in self.store for blob in wanted):
            lost = self.write_off()
            names = ", ".join(f"`{name}`" for name in self.ledger.names_reaching(keys))
            raise NbddpError(
                lost or f"{names} could not be fetched from the ranks: {self.store.last_error or 'try again'}"
            )

    def write_off(self) -> str:
        """Give up the results whose only copy was on a rank that is gone. Returns a sentence that names them."""
        ledger = self.ledger
        gone = {digest for digest in ledger.blobs if self.store.is_lost(digest)} if self._may_have_lost else set()
        self._may_have_lost = False
        lost: set[str] = set()
        for rank in (NOTEBOOK, *ledger.stale) if gone else ():
            keys = [
                key for key in (*ledger.base, *ledger.own) if any(b.digest in gone for b in self.blobs_of([key], rank))
            ]
            for name in set(ledger.names_reaching(keys, rank) if keys else ()):
                lost.add(name)
                why = f"`{name}` was left on the ranks, and was lost with them. Compute it again."
                sharded = any(r.kind is Kind.SHARD for key in keys for r in ledger.variants(key))
                if rank == NOTEBOOK or sharded:
                    self._revert(name, why)
                else:
                    ledger.set_own(name, rank, refusal(why))
        if not lost:
            return ""
        self.collect()
        return (
            f"What had been left on the ranks of {', '.join(f'`{name}`' for name in sorted(lost))} was lost with them. "
            "Where the notebook had an earlier value, it has that still."
        )

    def _revert(self, name: str, why: str) -> None:
        for key in self.ledger.reach([name], NOTEBOOK, names=False) & self.behind:
            self.behind.discard(key)
            if key in self.table.entries:
                self.table.entries[key].record = None  # so that the notebook's own value is sent again
        if isinstance(self.namespace.get(name), Remote) or self.namespace.get(name) is UNBOUND:
            self.namespace.set(name, Remote(why))
        self.forget([name])

    def bring_home(self) -> None:
        """Before ranks are ended on purpose: leave nothing with them alone."""
        if lost := self.write_off():
            self.say(lost)
        self.pull(list(self.behind))
        self.store.snapshot(
            [blob for blob in self.blobs_of(self.ledger.own, EVERY) if blob.digest in self.store.holders]
        )
        self.store.rescue()

    def drop_copies(self) -> None:
        """With no ranks, a copy of what the notebook has anyway is only a waste of memory."""
        self.forget([name for name in self.ledger.names if not reports.of_ranks_only(self.ledger, name)])

    def unshard(self) -> None:
        """New ranks cannot take up a rank's shards, so they will be sent the notebook's whole tensors."""
        keys = [key for key in self.ledger.base if any(r.kind is Kind.SHARD for r in self.ledger.variants(key))]
        self.pull(self.ledger.names_reaching(keys) if keys else ())
        for key in self.table.entries.keys() & keys:
            self.table.entries[key].record = None

    def is_wrapped(self, module: object) -> bool:
        key = self.table.keys.get(id(module))
        return any(record.kind is Kind.WRAPPER and record.refs[0] == key for record in self.ledger.base.values())

    def only_on_ranks_gpus(self) -> list[str]:
        """The models that are on the ranks' GPUs and on the notebook's CPU."""
        entries, base = self.table.entries, self.ledger.base
        parameters = (
            key for key, record in base.items() if record.traits & Trait.PARAMETER and record.traits & Trait.GPU
        )
        apart = {key for key in parameters if key in entries and getattr(entries[key].obj, "is_cpu", False)}
        names = self.ledger.names_reaching(apart) if apart else []
        return [name for name in names if hasattr(type(self.namespace.get(name)), "forward")]

    def has_shards(self) -> bool:
        return any(record.kind is Kind.SHARD or record.traits & Trait.SHARDED for record in self.ledger.base.values())


def refusal(why: str) -> Record:
    """A record for a name that has no value on a rank, and says why when it is used."""
    return Record(Kind.OPAQUE, pickle.dumps(("", "", why)), digest=xxhash.xxh3_128_digest(why.encode()))


def _as_shard(ledger: Ledger, key: Key) -> Record:
    return next((record for record in ledger.variants(key) if record.kind is Kind.SHARD), ABSENT)


class _StillWanted:
    """Objects that no shared name leads to, but that the notebook has bound under a new one or has yet to patch."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    @functools.cached_property
    def _bound(self) -> set[int]:
        namespace = self._shared.namespace
        return {id(namespace.variables[name]) for name in set(namespace.user_names()) - self._shared.ledger.names}

    def __contains__(self, key: Any) -> bool:
        shared = self._shared
        entry = shared.table.entries.get(key)
        if key in shared.behind or entry is None or (sys.getrefcount(entry.obj) > 2 and id(entry.obj) in self._bound):
            return key in shared.behind or entry is not None
        # `loader = DataLoader(shard); del shard` must leave each rank its own shard.
        held_elsewhere = shared.ledger.is_unheld(key) and sys.getrefcount(entry.obj) > 2
        return held_elsewhere and not shared.ledger.reach([key], EVERY, names=False).isdisjoint(shared.ledger.own)

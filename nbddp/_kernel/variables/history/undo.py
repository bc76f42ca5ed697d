"""What the last `%%ddp` cell replaced, for `%ddp undo`. Runs in the kernel.

It keeps records and their blobs, and those of the notebook's objects that the cell let go of. It keeps nothing on a
rank, so a GPU's memory is freed as without it.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.variables.history import overlap
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.table import UNBOUND, Entry
from nbddp._protocol.records import ABSENT, Blob, Key, Kind, Record
from nbddp._resources import in_words
from nbddp._rules.ledger import EVERY, Versions

_NOTHING = "There is nothing to undo: %ddp undo takes back the last %%ddp cell, once."


class Undo:
    def __init__(self, side: NotebookSide) -> None:
        self._side = side
        self._held: list[Record] = []
        self.drop()

    def drop(self, why: str = _NOTHING) -> None:
        self._side.ledger.release(self._held)
        self._held, self._why_not = [], why
        self.before: dict[Key, Versions] = {}
        self._after: dict[Key, Versions] = {}
        #: What only the old records lead to, in case that is collected; and the notebook's objects of it.
        self._let_go: dict[Key, Versions] = {}
        self._entries: dict[Key, Entry] = {}
        #: What the notebook had under the names that the ranks had not.
        self._unshared: dict[str, Any] = {}

    @property
    def is_possible(self) -> bool:
        return not self._why_not

    def note_before(self, keys: Iterable[Key]) -> None:
        """Just before a cell's changes go into the ledger."""
        side = self._side
        self.drop("")
        self.before = {key: side.ledger.versions(key) for key in keys if type(key) is int or str(key)[0] != "@"}
        names = (key for key, old in self.before.items() if isinstance(key, str) and old.notebook is None)
        self._unshared = {name: side.namespace.get(name) for name in names}

    def note_after(self) -> None:
        """Just after, and before any garbage is collected."""
        side, ledger = self._side, self._side.ledger
        self._after = {key: ledger.versions(key) for key in self.before}
        pending = [ref for key, old in self.before.items() if (had := old.refs) for ref in had - self._after[key].refs]
        while pending:
            if isinstance(key := pending.pop(), int) and key not in self._let_go:
                self._let_go[key] = self.before.get(key) or ledger.versions(key)
                pending += self._let_go[key].refs
        self._entries = {key: side.table.entries[key] for key in self._let_go.keys() & side.table.entries.keys()}
        blobs = _blobs_in([*self.before.values(), *self._let_go.values()])
        size, limit = sum(blob.size for blob in blobs), side.pool.settings.max_undo_bytes
        if size > limit:
            self.drop(
                f"The last %%ddp cell was too large to undo: it replaced {in_words(size)}, and "
                f"DDPMagics.max_undo_bytes allows {in_words(limit)}."
            )
        elif not all(blob.digest in side.store for blob in blobs):
            self.drop(
                "The last %%ddp cell cannot be undone: it changed results that --no-return had left on the ranks."
            )
        else:
            self._held = [Record(Kind.ABSENT, blobs=tuple(blobs))]
            ledger.hold(self._held)

    def trim(self) -> None:
        """The notebook has deleted or rebound a variable, perhaps to free it. Undo would not bring that back."""
        if self._why_not:
            return
        ledger = self._side.ledger
        names = {key for key in self._after if isinstance(key, str)}
        wanted = names | self._to_restore({name for name in names if not self._after[name].are(ledger.versions(name))})
        for table in (self.before, self._after, self._let_go, self._entries):
            for key in table.keys() - wanted:
                del table[key]
        held = [Record(Kind.ABSENT, blobs=tuple(_blobs_in([*self.before.values(), *self._let_go.values()])))]
        ledger.hold(held)
        ledger.release(self._held)
        self._held = held
        self._side.store.release(ledger.collect_blobs())

    def carry_out(self) -> tuple[list[str], bool]:
        """Returns the variables that stay as plain cells have left them, and whether a model was sharded anew."""
        if self._why_not:
            raise NbddpError(self._why_not)
        side, ledger = self._side, self._side.ledger
        since = {key for key, after in self._after.items() if not after.are(ledger.versions(key))}
        rebound = {key for key in since if isinstance(key, str)}
        changed = overlap.changed_in_place(side, self.before.keys(), {key for key in since if key in ledger})
        kept = rebound.union(*(keys for name, keys in changed.items() if name not in rebound))
        keys = self._to_restore(kept)
        resharded = any(ledger.is_sharded(key) and not self._had_shards(key) for key in keys & self.before.keys())
        for key in keys:
            if key not in ledger and key in self._entries:
                side.table.put(key, self._entries[key])
            ledger.restore(key, self.before.get(key) or self._let_go[key])
        unshared = keys & self._unshared.keys()
        side.fall_behind((keys & self.before.keys()) - unshared)
        for name in self._unshared.keys() & unshared:
            side.namespace.set(name, self._unshared[name])
        names = self._unshared.keys() & unshared
        side.forget([name for name in names if not ledger.is_apart(name) or self._unshared[name] is not UNBOUND])
        side.pull(keys & side.behind)
        self.drop()
        side.collect()
        return sorted(name for name in {*rebound, *changed} if name.isidentifier()), resharded

    def _had_shards(self, key: Key) -> bool:
        return (self.before[key].notebook or ABSENT).kind in (Kind.SHARD, Kind.ABSENT)

    def _to_restore(self, kept: Set[Key]) -> set[Key]:
        """What the variables led to before the cell, as far as that is different now or gone."""
        ledger, found, seen = self._side.ledger, set(), set(kept)
        pending: list[Key] = [*ledger.names, *(key for key in self.before if isinstance(key, str))]
        while pending:
            if (key := pending.pop()) not in seen:
                seen.add(key)
                old = self.before.get(key) or (None if key in ledger else self._let_go.get(key))
                if old:
                    found.add(key)
                pending += old.refs if old else (ref for r in ledger.records(key, EVERY) for ref in r.refs)
        return found


def _blobs_in(versions: Iterable[Versions]) -> set[Blob]:
    return {blob for of_key in versions for record in of_key.records for blob in record.blobs}

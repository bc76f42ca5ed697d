"""What every rank's variables are, as records. Pure bookkeeping: no I/O, and no object of the user's.

Invariants:
- A rank's value of a key is `own[key][rank]` if there is one, else `base[key]`, which is also the notebook's.
- `stale[rank]` holds each key whose value that rank lacks. So a new rank is restored by marking everything stale.
- Every record that is held is counted, with its references and its blobs, so that garbage is found without a sweep.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping

import msgspec

from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait

Own = dict[Key, dict[int, Record]]
#: In place of a rank: the notebook's values, or all ranks' together.
NOTEBOOK, EVERY = -1, -2


class Ledger:
    def __init__(self) -> None:
        self.base: dict[Key, Record] = {}
        self.own: Own = {}
        self.stale: dict[int, set[Key]] = {}
        self.names: set[str] = set()
        #: The values that differed by rank in pools of other sizes. They are valid again at that size.
        self.shelved: dict[int, Own] = {}
        #: Tensors and optimizers that DDP has kept equal.
        self.replicas: set[Key] = set()
        self.blobs: Counter[bytes] = Counter()
        self.unused_blobs: set[bytes] = set()
        self._holders: Counter[Key] = Counter()
        self._suspects: set[Key] = set()

    @property
    def size(self) -> int:
        return len(self.stale)

    def __contains__(self, key: object) -> bool:
        return key in self.base or key in self.own

    def record(self, key: Key, rank: int) -> Record | None:
        own = self.own.get(key)
        return (own and own.get(rank)) or self.base.get(key)

    def variants(self, key: Key) -> list[Record]:
        found = [self.base[key]] if key in self.base else []
        return [*found, *self.own[key].values()] if key in self.own else found

    def reach(
        self, roots: Iterable[Key], rank: int, names: bool = True, stop: Callable[[Record], object] | None = None
    ) -> set[Key]:
        """The keys that `roots` lead to. `names` follows code to its globals; `stop` says what to leave out."""
        found: set[Key] = set()
        pending = list(roots)
        while pending:
            if (key := pending.pop()) not in found:
                for record in self.variants(key) if rank == EVERY else filter(None, [self.record(key, rank)]):
                    if not (stop and stop(record)):
                        found.add(key)
                        pending += record.refs if names else (ref for ref in record.refs if type(ref) is int)
        return found

    def assign(self, key: Key, record: Record) -> None:
        """The notebook has changed this, so it is so on every rank."""
        if old := self.base.get(key):
            self.level([key])
            kept = old.traits & (Trait.GPU | Trait.SHARDED) if old.kind is record.kind else 0
            record = msgspec.structs.replace(record, traits=record.traits | kept) if kept else record
        self._put(self.base, key, record)
        self.mark_stale([key])

    def level(self, keys: Iterable[Key]) -> None:
        """Give every rank the notebook's value of these keys."""
        for key in keys:
            if key in self.base:
                self._unshelve(key)
                for rank in self._drop_own(key):
                    self.stale[rank].add(key)

    def mark_stale(self, keys: Collection[Key], ranks: Iterable[int] | None = None) -> None:
        for rank in self.stale if ranks is None else ranks:
            self.stale[rank].update(keys)

    def lose(self, rank: int) -> None:
        if rank in self.stale:
            self.stale[rank] = {*self.base, *self.own}

    def merge(self, reports: Mapping[int, Mapping[Key, Record]], lead: int, left_out: Collection[int]) -> set[Key]:
        """Take in what the ranks changed. Returns the keys whose value in the notebook is now another."""
        groups: dict[int, tuple[Mapping[Key, Record], list[int]]] = {}  # ranks that said the same share one mapping
        for rank, report in reports.items():
            groups.setdefault(id(report), (report, []))[1].append(rank)
        if len(groups) == 1 and len(reports) == self.size:
            return self._merge_alike(reports[lead])
        renewed = set()
        for key in {key for report, _ in groups.values() for key in report}:
            before = {rank: self.record(key, rank) for rank in self.stale}
            after = {rank: reports.get(rank, {}).get(key) or before[rank] for rank in self.stale}
            base = after[lead] if key in reports.get(lead, ()) else self.base.get(key)
            if base is not None and key in reports.get(lead, ()):
                renewed.add(key)
                after.update(dict.fromkeys(left_out, base))
                self._unshelve(key)
            if isinstance(key, str) and base is not None:
                after = {rank: record or ABSENT for rank, record in after.items()}
            self._set(key, base, after)
            for rank, stale in self.stale.items():
                if key in reports.get(rank, ()):
                    stale.discard(key)
                elif after[rank] is not before[rank] or before[rank] is None:
                    stale.add(key)
        return renewed

    def _merge_alike(self, report: Mapping[Key, Record]) -> set[Key]:
        for key, record in report.items():
            self._put(self.base, key, record)
            self._drop_own(key)
            self._unshelve(key)
        for stale in self.stale.values():
            stale.difference_update(report)
        return set(report)

    def take_from(self, source: int, keys: Iterable[Key], everywhere: bool) -> set[Key]:
        """Make one rank's values the notebook's, and maybe every rank's. Returns those new to the notebook."""
        renewed = set()
        for key in keys:
            record = self.record(key, source)
            if record is None or key not in self.own:
                continue
            if not record.same(self.base.get(key)):
                renewed.add(key)
            before = {rank: self.record(key, rank) for rank in self.stale}
            self._set(key, record, {} if everywhere else before)
            self.mark_stale([key], (r for r in before if not before[r] or (everywhere and not record.same(before[r]))))
        return renewed

    def set_own(self, key: Key, rank: int, record: Record) -> None:
        self._set(key, self.base.get(key), {**self.own.get(key, {}), rank: record})
        self.stale[rank].add(key)

    def _set(self, key: Key, base: Record | None, by_rank: Mapping[int, Record | None]) -> None:
        self._drop_own(key)
        if base is not None:
            self._put(self.base, key, base)
        own = {rank: record for rank, record in by_rank.items() if record and not record.same(base)}
        if own:
            self.own[key] = own
            self._note(key)
            self.hold(own.values())

    def forget(self, name: str) -> None:
        self.names.discard(name)
        self._remove(name)

    def resize(self, size: int) -> None:
        """Shelve what differs by rank. A replicated model is the notebook's, with its statistics and cached values."""
        if self.size and size != self.size:
            holders = (
                key
                for key, record in self.base.items()
                if record.traits & Trait.TRAINABLE and record.kind is Kind.OBJECT
            )
            for key in [*holders] if self.own and self.replicas else ():
                parts = self.reach([key], EVERY, names=False, stop=lambda record: record.traits & Trait.SIZED)
                self.level(parts if not parts.isdisjoint(self.replicas) else ())
            self.level(self.reach(self.replicas, EVERY, names=False) & self.own.keys())
            only_on_first = {
                key for key, own in self.own.items() if all(record.same(ABSENT) for record in own.values())
            }
            for key in only_on_first:
                self._drop_own(key)
            sized: Own = {key: {} for key, record in self.base.items() if record.traits & Trait.SIZED}
            sized = {key: own for key, own in sized.items() if not self.torn([key])}
            self.shelved[self.size], self.own = sized | self.own, {}
            self.own = {key: own for key, own in self.shelved.pop(size, {}).items() if own}
            self.own.update((key, dict.fromkeys(range(1, size), ABSENT)) for key in only_on_first - self.own.keys())
        self.stale = {rank: {*self.base, *self.own} for rank in range(size)}

    def torn(self, keys: Collection[Key]) -> int | None:
        """The size of the pool in which some of these keys differed by rank, if that is not this one's."""
        return next((size for size, own in self.shelved.items() if not own.keys().isdisjoint(keys)), None)

    def differs(self, name: str) -> bool:
        """Whether a variable differs by rank, models and optimizers aside."""
        below = self.reach([name], NOTEBOOK, names=False)
        if below.isdisjoint(self.own) and not self.torn(below):
            return False
        is_model = any(self.base[key].traits & Trait.PARAMETER for key in below)  # a metric is a module too
        excepted = Trait.INCIDENTAL | (Trait.TRAINABLE if is_model else 0)
        keys = self.reach([name], NOTEBOOK, names=False, stop=lambda record: record.traits & excepted)
        if name in self.base and any(self.base[ref].traits & excepted for ref in self.base[name].refs[:1]):
            keys.discard(name)
        owns = (own.get(key, {}) for own in (self.own, *self.shelved.values()) for key in keys)
        return any(record.kind is not Kind.ABSENT for own in owns for record in own.values())

    def names_reaching(self, keys: Collection[Key], rank: int = EVERY) -> list[str]:
        return sorted(name for name in self.names if not self.reach([name], rank, names=False).isdisjoint(keys))

    def collect(self, keep: Container[Key]) -> list[Key]:
        """Remove the objects that nothing leads to any more, looking only below those that have lost a holder."""
        suspects, self._suspects = self._suspects, set()
        below: dict[Key, list[Key]] = {}
        pending = list(suspects)
        while pending:
            if (key := pending.pop()) not in below:
                below[key] = [ref for record in self._all_records(key) for ref in record.refs if type(ref) is int]
                pending += below[key]
        inside = Counter(ref for refs in below.values() for ref in refs)
        self._suspects = {key for key in below if key in keep}
        pending = [key for key in below if self._holders[key] > inside[key] or key in self._suspects]
        while pending:
            pending += below.pop(pending.pop(), ())
        spared = set(self._suspects)
        for key in below:
            self._remove(key)
        self._suspects = spared
        return list(below)

    def is_unheld(self, key: Key) -> bool:
        return not self._holders[key]

    def hold(self, records: Iterable[Record]) -> None:
        for record in records:
            self._holders.update(ref for ref in record.refs if type(ref) is int)
            for blob in record.blobs:
                self.blobs[blob.digest] += 1

    def release(self, records: Iterable[Record], replaced_by: Collection[Key] = ()) -> None:
        for record in records:
            for ref in record.refs:
                if type(ref) is int:
                    _count_down(self._holders, ref)
                    if ref not in replaced_by:
                        self._suspects.add(ref)
            self.unused_blobs.update(blob.digest for blob in record.blobs if _count_down(self.blobs, blob.digest))

    def _all_records(self, key: Key) -> Iterator[Record]:
        yield from self.variants(key)
        for own in self.shelved.values():
            yield from own.get(key, {}).values()

    def _put(self, into: dict[Key, Record], key: Key, record: Record) -> None:
        self._note(key)
        self.hold([record])
        if old := into.get(key):
            self.release([old], set(record.refs))
        into[key] = record

    def _note(self, key: Key) -> None:
        if isinstance(key, str):
            self.names.add(key)
        elif key not in self.base:
            self._suspects.add(key)

    def _drop_own(self, key: Key) -> Iterable[int]:
        own = self.own.pop(key, {})
        self.release(own.values())
        return own

    def _unshelve(self, key: Key) -> None:
        for own in self.shelved.values():
            self.release(own.pop(key, {}).values())

    def _remove(self, key: Key) -> None:
        self.release(filter(None, [self.base.pop(key, None)]))
        self._drop_own(key)
        self._unshelve(key)
        self.replicas.discard(key)
        for stale in self.stale.values():
            stale.discard(key)


def _count_down(counter: Counter[Key] | Counter[bytes], item: Key | bytes) -> bool:
    """True if that was the last."""
    counts: dict[Key | bytes, int] = counter  # type: ignore[assignment]
    counts[item] -= 1
    return counts[item] <= 0 and counts.pop(item) <= 0

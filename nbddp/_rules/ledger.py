"""What every rank's variables are, as records. Pure bookkeeping: no I/O, and no object of the user's.

Invariants:
- A rank's value of a key is its own record if it has one, and otherwise the notebook's.
- A rank *lacks* each key whose value its process does not have. So a new rank is restored by lacking everything.
- Values that differed by rank in a pool of another size are *parked*. They are valid again at that size.
- Every record that is held is counted, with its references and its blobs, so that garbage is found without a sweep.

The state changes only through the methods below. The collections that they return are live, and are not to be changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Set
from typing import NamedTuple, TypeVar

import msgspec

from nbddp._protocol.records import ABSENT, Blob, Key, Kind, Record, Trait

Records = dict[Key, Record]
_ByRank = dict[Key, dict[int, Record]]
_Item = TypeVar("_Item")
#: In place of a rank: the notebook's values, or all ranks' together.
NOTEBOOK, EVERY = -1, -2


class Versions(NamedTuple):
    """All the values of one key, at one moment."""

    notebook: Record | None
    #: By the size of the pool, with 0 for the present one; and then by rank.
    own: dict[int, dict[int, Record]]

    @property
    def records(self) -> list[Record]:
        found = [self.notebook] if self.notebook else []
        for own in self.own.values():
            found += own.values()
        return found

    @property
    def refs(self) -> set[Key]:
        return {ref for record in self.records for ref in record.refs if type(ref) is int}

    def are(self, other: Versions) -> bool:
        return list(map(id, self.records)) == list(map(id, other.records))


class Ledger:
    def __init__(self) -> None:
        self._notebook: Records = {}
        self._own: _ByRank = {}
        self._lacking: dict[int, set[Key]] = {}
        self._names: set[str] = set()
        self._parked: dict[int, _ByRank] = {}  # by the size of the pool
        self._replicas: set[Key] = set()
        self._holders: dict[Key, int] = {}
        self._blob_holders: dict[bytes, int] = {}
        #: What has lost a holder, or never had one. Only these can have become garbage.
        self._suspects: set[Key] = set()
        self._suspect_blobs: set[bytes] = set()

    # Questions.

    @property
    def size(self) -> int:
        return len(self._lacking)

    @property
    def ranks(self) -> range:
        return range(self.size)

    @property
    def names(self) -> Set[str]:
        return self._names

    @property
    def notebook(self) -> Mapping[Key, Record]:
        return self._notebook

    @property
    def per_rank(self) -> Set[Key]:
        """The keys for which some rank of this pool has a value of its own."""
        return self._own.keys()

    @property
    def blobs(self) -> Set[bytes]:
        return self._blob_holders.keys()

    @property
    def was_resized(self) -> bool:
        return bool(self._parked)

    @property
    def has_parked(self) -> bool:
        return any(self._parked.values())

    def __contains__(self, key: object) -> bool:
        return key in self._notebook or key in self._own

    def __iter__(self) -> Iterator[Key]:
        return iter(self._notebook.keys() | self._own.keys())

    def record(self, key: Key, rank: int) -> Record | None:
        own = self._own.get(key)
        return (own and own.get(rank)) or self._notebook.get(key)

    def own_records(self, key: Key) -> Mapping[int, Record]:
        return self._own.get(key, {})

    def own_at_any_size(self, key: Key) -> Iterator[Record]:
        for by_rank in (self._own, *self._parked.values()):
            yield from by_rank.get(key, {}).values()

    def variants(self, key: Key) -> list[Record]:
        """Every value that the key has in this pool, the notebook's first."""
        found = [self._notebook[key]] if key in self._notebook else []
        return [*found, *self._own[key].values()] if key in self._own else found

    def records(self, key: Key, rank: int) -> list[Record]:
        """One rank's value, if it has any, or `EVERY` rank's."""
        if rank == EVERY:
            return self.variants(key)
        record = self.record(key, rank)
        return [record] if record else []

    def versions(self, key: Key) -> Versions:
        if not self.is_apart(key):
            return Versions(self._notebook.get(key), {})
        places = ((0, self._own), *self._parked.items())
        return Versions(self._notebook.get(key), {size: dict(own[key]) for size, own in places if key in own})

    def lacking(self, rank: int) -> Set[Key]:
        return self._lacking[rank]

    def is_apart(self, key: Key) -> bool:
        """Whether some rank has a value of its own, in this pool or parked."""
        return key in self._own or (bool(self._parked) and any(key in parked for parked in self._parked.values()))

    def is_sharded(self, key: Key) -> bool:
        return any(record.kind is Kind.SHARD for record in self.variants(key))

    def is_held(self, key: Key) -> bool:
        return key in self._holders

    def blobs_of(self, keys: Iterable[Key], rank: int) -> list[Blob]:
        return [blob for key in keys for record in self.records(key, rank) for blob in record.blobs]

    def reach(
        self, roots: Iterable[Key], rank: int, names: bool = True, stop: Callable[[Record], object] | None = None
    ) -> set[Key]:
        """The keys that `roots` lead to. `names` follows code to its globals; `stop` says what to leave out."""
        found: set[Key] = set()
        pending = list(roots)
        shared, apart = self._notebook.get, self._own
        while pending:
            key = pending.pop()
            if key in found:
                continue
            if not stop and key not in apart and (alike := shared(key)):  # most are so
                found.add(key)
                pending += alike.refs if names or not alike.refs else _objects_in(alike)
                continue
            for record in self.records(key, rank):
                if not (stop and stop(record)):
                    found.add(key)
                    pending += record.refs if names else _objects_in(record)
        return found

    def names_reaching(self, keys: Collection[Key], rank: int = EVERY) -> list[str]:
        if not keys:  # spares a walk from every name
            return []
        return sorted(name for name in self._names if not self.reach([name], rank, names=False).isdisjoint(keys))

    def parked_size(self, keys: Collection[Key]) -> int | None:
        """The size of the pool in which some of these keys differed by rank, if that is not this one's."""
        return next((size for size, parked in self._parked.items() if not parked.keys().isdisjoint(keys)), None)

    def at_size(self, size: int) -> Ledger:
        """The values as they were in the pool of a `parked_size`. It is only for questions."""
        then = Ledger()
        then._notebook, then._own = self._notebook, self._parked[size]
        then._lacking = {rank: set() for rank in range(size)}
        return then

    def differs(self, name: str) -> bool:
        """Whether a variable differs by rank, models and optimizers aside."""
        below = self.reach([name], NOTEBOOK, names=False)
        if below.isdisjoint(self._own) and not self.parked_size(below):
            return False
        # A metric is a module too, but has no parameters, and its difference matters.
        is_model = any(self._notebook[key].traits & Trait.PARAMETER for key in below)
        excepted = Trait.INCIDENTAL | (Trait.TRAINABLE if is_model else 0)
        keys = self.reach([name], NOTEBOOK, names=False, stop=lambda record: record.traits & excepted)
        value = self._notebook.get(name, ABSENT).refs[:1]
        if any(self._notebook[key].traits & excepted for key in value):
            keys.discard(name)
        return any(record.kind is not Kind.ABSENT for key in keys for record in self.own_at_any_size(key))

    # Values change. `writes` says when.

    def assign(self, key: Key, record: Record, keep: Callable[[Record], Record | None] = lambda own: None) -> bool:
        """The notebook has changed this. A rank's own value, parked or not, becomes what `keep` makes of it.

        Returns whether that was None for some rank, which then has the notebook's.
        """
        places = [by_rank for by_rank in (self._own, *self._parked.values()) if key in by_rank]
        kept = [{rank: keep(own) for rank, own in by_rank[key].items()} for by_rank in places]
        if old := self._notebook.get(key):
            self.level([key])
            # The notebook sees a whole tensor on its own device, and cannot tell how the ranks keep it.
            placement = old.traits & (Trait.GPU | Trait.SHARDED)
            if placement and old.kind is record.kind:
                record = msgspec.structs.replace(record, traits=record.traits | placement)
        self._set_in_notebook(key, record)
        self.mark_stale([key])
        for by_rank, made in zip(places if old else (), kept, strict=False):
            own = {rank: value for rank, value in made.items() if value and not value.same(record)}
            if own or (by_rank is not self._own and record.traits & Trait.SIZED):
                by_rank[key] = own
                self.hold(own.values())
        return bool(old) and any(None in made.values() for made in kept)

    def level(self, keys: Iterable[Key]) -> None:
        """Give every rank the notebook's value of these keys."""
        for key in keys:
            if key in self._notebook:
                self._drop_parked(key)
                self.mark_stale([key], self._drop_own(key))

    def set_own(self, key: Key, rank: int, record: Record) -> None:
        self._set(key, self._notebook.get(key), {**self.own_records(key), rank: record})
        self._lacking[rank].add(key)

    def merge(self, reports: Mapping[int, Mapping[Key, Record]], lead: int, left_out: Collection[int]) -> set[Key]:
        """Take in what the ranks changed. Returns the keys whose value in the notebook is now another.

        The notebook, and the ranks that were left out, follow the lead. Ranks that said the same share one mapping.
        """
        distinct = {id(report): report for report in reports.values()}.values()
        if len(distinct) == 1 and len(reports) == self.size:
            return self._merge_alike(reports[lead])
        led = reports.get(lead, {})
        keys = {key for report in distinct for key in report}
        if len(reports) == self.size:  # under DDP, all but a few are the same on every rank
            alike = dict(led)
            for report in distinct:
                alike = {key: record for key, record in alike.items() if report is led or record.same(report.get(key))}
            keys -= self._merge_alike(alike)
        for key in keys:
            before = {rank: self.record(key, rank) for rank in self.ranks}
            after = {rank: reports.get(rank, {}).get(key) or before[rank] for rank in self.ranks}
            in_notebook = led.get(key) or self._notebook.get(key)
            if key in led:
                after.update(dict.fromkeys(left_out, in_notebook))
                self._drop_parked(key)
            if isinstance(key, str) and in_notebook is not None:  # a rank that never bound it must not get the lead's
                after = {rank: record or ABSENT for rank, record in after.items()}
            self._set(key, in_notebook, after)
            for rank, lacking in self._lacking.items():
                if key in reports.get(rank, ()):
                    lacking.discard(key)
                elif after[rank] is not before[rank] or before[rank] is None:
                    lacking.add(key)
        return set(led)

    def _merge_alike(self, report: Mapping[Key, Record]) -> set[Key]:
        for key, record in report.items():
            self._set_in_notebook(key, record)
            if self.is_apart(key):
                self._drop_own(key)
                self._drop_parked(key)
        for rank in self.ranks:
            self.delivered(report, rank)
        return set(report)

    def take_from(self, source: int, keys: Iterable[Key], everywhere: bool) -> set[Key]:
        """Make one rank's values the notebook's, and maybe every rank's. Returns those new to the notebook."""
        renewed = set()
        for key in keys:
            record = self.record(key, source)
            if record is None or key not in self._own:
                continue
            if not record.same(self._notebook.get(key)):
                renewed.add(key)
            before = {rank: self.record(key, rank) for rank in self.ranks}
            self._set(key, record, {} if everywhere else before)
            changed = [rank for rank, old in before.items() if not old or (everywhere and not record.same(old))]
            self.mark_stale([key], changed)
        return renewed

    def note_replicas(self, keys: Iterable[Key]) -> None:
        """DDP keeps these tensors and optimizers equal on all ranks."""
        self._replicas.update(key for key in keys if key in self)

    def place_on_gpu(self, key: Key) -> None:
        """Ranks that have GPUs are to keep this tensor there. Its value is as it was."""
        for record in self.variants(key):
            record.traits |= Trait.GPU

    def restore(self, key: Key, versions: Versions) -> None:
        """The pool must have the size that it had then."""
        if versions.notebook is None:
            self._remove(key)
        self._drop_parked(key)
        self._set(key, versions.notebook, versions.own.get(0, {}))
        for size in versions.own.keys() & self._parked.keys():
            self._parked[size][key] = versions.own[size]
            self.hold(versions.own[size].values())
        self.mark_stale([key] if key in self else [])

    def forget(self, name: str) -> None:
        self._names.discard(name)
        self._remove(name)

    # Ranks come and go, and are sent things.

    def mark_stale(self, keys: Collection[Key], ranks: Iterable[int] | None = None) -> None:
        for rank in self._lacking if ranks is None else ranks:
            self._lacking[rank].update(keys)

    def delivered(self, keys: Iterable[Key], rank: int) -> None:
        self._lacking[rank].difference_update(keys)

    def lose(self, rank: int) -> None:
        if rank in self._lacking:
            self._lacking[rank] = set(self)

    def resize(self, size: int) -> None:
        """New ranks take over. What differs by rank is parked if their number is another."""
        if self.size and size != self.size:
            self._level_replicas()
            self._park(size)
        self._lacking = {rank: set(self) for rank in range(size)}

    def _level_replicas(self) -> None:
        """A replicated model is the notebook's at any size, with its statistics and its cached values."""
        if not (self._own and self._replicas):
            return
        # ZeRO's optimizer keeps a rank's share of the state in an ordinary one.
        sized = [key for key, record in self._notebook.items() if record.traits & Trait.SIZED]
        shares = {
            ref for key in sized if self._notebook[key].traits & Trait.TRAINABLE for ref in self._notebook[key].refs
        }
        for key, record in list(self._notebook.items()):
            if record.traits & Trait.TRAINABLE and record.kind is Kind.OBJECT and key not in shares:
                parts = self.reach([key], EVERY, names=False, stop=lambda part: part.traits & Trait.SIZED)
                if not parts.isdisjoint(self._replicas):
                    self.level(parts)
        self.level(self.reach(self._replicas, EVERY, names=False) & self._own.keys())

    def _park(self, new_size: int) -> None:
        # What `if rank == 0:` bound is as good at any size.
        only_on_first = {key for key, own in self._own.items() if all(map(ABSENT.same, own.values()))}
        for key in only_on_first:
            self._drop_own(key)
        # What was made for one number of ranks, as a DistributedSampler is, is parked even if it is equal on all.
        sized = (key for key, record in self._notebook.items() if record.traits & Trait.SIZED)
        self._parked[self.size] = {key: {} for key in sized if not self.parked_size([key])} | self._own
        self._own = {key: own for key, own in self._parked.pop(new_size, {}).items() if own}
        for key in only_on_first - self._own.keys():
            self._own[key] = dict.fromkeys(range(1, new_size), ABSENT)

    # Garbage.

    def collect(self, keep: Container[Key]) -> list[Key]:
        """Remove the objects that nothing leads to any more, and return them.

        This is trial deletion: among all that lies below the suspects, an object lives if it has more holders than
        those account for, or if one that lives leads to it.
        """
        below: dict[Key, list[Key]] = {}
        pending = list(self._suspects)
        while pending:
            key = pending.pop()
            if key not in below:
                below[key] = [ref for record in self.versions(key).records for ref in record.refs if type(ref) is int]
                pending += below[key]
        held_inside = Counter(ref for refs in below.values() for ref in refs)
        kept = {key for key in below if key in keep}
        living = [key for key in below if self._holders.get(key, 0) > held_inside.get(key, 0) or key in kept]
        while living:
            living += below.pop(living.pop(), ())
        for key in below:
            self._remove(key)
        self._suspects = kept  # they are garbage as soon as `keep` lets go
        return list(below)

    def offer_blobs(self, digests: Iterable[bytes]) -> None:
        """These have been stored. Unless a record comes to hold them, `collect_blobs` returns them."""
        self._suspect_blobs.update(digests)

    def collect_blobs(self) -> set[bytes]:
        suspects, self._suspect_blobs = self._suspect_blobs, set()
        return {digest for digest in suspects if digest not in self._blob_holders}

    def hold(self, records: Iterable[Record]) -> None:
        """Keep what these records refer to from being collected."""
        holders, blob_holders = self._holders, self._blob_holders
        for record in records:
            for ref in record.refs:
                if type(ref) is int:
                    holders[ref] = holders.get(ref, 0) + 1
            for blob in record.blobs:
                blob_holders[blob.digest] = blob_holders.get(blob.digest, 0) + 1

    def release(self, records: Iterable[Record], still_held: Container[Key] = ()) -> None:
        for record in records:
            for ref in record.refs:
                if type(ref) is int:
                    _count_down(self._holders, ref)
                    if ref not in still_held:
                        self._suspects.add(ref)
            for blob in record.blobs:
                _count_down(self._blob_holders, blob.digest)
                self._suspect_blobs.add(blob.digest)

    # Every record enters and leaves through these, which keep the counts.

    def _set(self, key: Key, in_notebook: Record | None, by_rank: Mapping[int, Record | None]) -> None:
        self._drop_own(key)
        if in_notebook is not None:
            self._set_in_notebook(key, in_notebook)
        own = {rank: record for rank, record in by_rank.items() if record and not record.same(in_notebook)}
        if own:
            self._own[key] = own
            self._introduce(key)
            self.hold(own.values())

    def _set_in_notebook(self, key: Key, record: Record) -> None:
        self.hold((record,))
        if old := self._notebook.get(key):
            self.release((old,), set(record.refs))
        else:
            self._introduce(key)
        self._notebook[key] = record

    def _introduce(self, key: Key) -> None:
        if isinstance(key, str):
            self._names.add(key)
        elif key not in self._notebook:
            self._suspects.add(key)

    def _drop_own(self, key: Key) -> Collection[int]:
        """Returns the ranks that had a value of their own."""
        own = self._own.pop(key, {})
        self.release(own.values())
        return own

    def _drop_parked(self, key: Key) -> None:
        for parked in self._parked.values():
            self.release(parked.pop(key, {}).values())

    def _remove(self, key: Key) -> None:
        if record := self._notebook.pop(key, None):
            self.release([record])
        if self.is_apart(key):
            self._drop_own(key)
            self._drop_parked(key)
        self._replicas.discard(key)
        for lacking in self._lacking.values():
            lacking.discard(key)


def _objects_in(record: Record) -> list[Key]:
    """Its references, less the global names that code reads. A name is a root, and is never garbage."""
    return [ref for ref in record.refs if type(ref) is int] if record.refs else []


def _count_down(counts: dict[_Item, int], item: _Item) -> None:
    if (count := counts.pop(item, 0)) > 1:
        counts[item] = count - 1

"""Makes a process's objects what some records say, in place. Runs in a script's ranks that follow another's writes.

A follower's table always has the records of its latest scan or patch, so what it lacks is found by comparing.
While it has the notebook's values on loan, it keeps all that it needs to put its own back:
- for an object that can be patched there and back, the bytes that the loan overwrites;
- any other object itself, untouched, under a spare key, so that holders which no scan has met keep a live one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

from nbddp._errors import NbddpError
from nbddp._objects.buffers import blobs
from nbddp._objects.patch import Patch, PatchError
from nbddp._objects.scan import Scan
from nbddp._objects.table import Table
from nbddp._process_state import setting_table
from nbddp._protocol.records import Key, Kind, Record, Trait
from nbddp._rules import counterparts
from nbddp._rules.ledger import Records

_STATE_METHODS = ("__getstate__", "__setstate__")


class Follower:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._notebook: Records = {}
        #: The keys that were there before the notebook's turn began, and those of them that were this rank's own.
        self._older: set[Key] = set()
        self._own: Records = {}
        self._saved: dict[bytes, bytes] = {}
        self._set_aside: set[int] = set()

    @property
    def own_keys(self) -> Set[Key]:
        return self._own.keys()

    def compare(self, scan: Scan, changed: Records, older: set[Key]) -> Records:
        """Take in this rank's scan and the notebook's changes. Returns its own values among the `older` keys."""
        keys = counterparts.find(changed, scan.changes(), self._table.entries)
        scan.commit(scan.records)
        if keys:
            self._table.rename(keys)
            older = {keys.get(key, key) if isinstance(key, int) else key for key in older}
        self._notebook |= changed
        # A holder that is met during a loan still has the object that was set aside, and is to end with it.
        homes: dict[Key, Key] = {_spare(key): key for key in self._set_aside}
        older = older - homes.keys()
        present = {key: record.renamed(homes) for key in older if (record := self._table.entries[key].record)}
        own = {key: record for key, record in present.items() if not record.same(self._notebook.get(key))}
        self._older |= older
        self._own |= own
        return own

    def borrow(self, sources: Mapping[bytes, blobs.Source]) -> Records:
        """Get ready to take the notebook's values for a while. Returns the records that this needs."""
        # Renaming an object changes the records of its holders, and a view cannot be patched to another owner.
        while whole := {key for key in self._older if isinstance(key, int) and self._must_be_set_aside(key)}:
            self._set_aside |= whole
            self._table.rename({key: _spare(key) for key in whole})
        for key in self._own.keys() & self._notebook.keys() - self._set_aside:
            unsaved = {blob.digest for blob in self._own[key].blobs} - self._saved.keys()
            self._saved.update((digest, sources[digest].read()) for digest in unsaved if digest in sources)
        return self._lacking(self._notebook)

    def give_back(self, own: Records) -> Records:
        """Get ready to end with these own values, and the notebook's for the rest. Returns the records needed."""
        if self._set_aside:
            spares = {key: _spare(key) for key in self._set_aside}
            self._table.rename(spares | {spare: key for key, spare in spares.items()})
        return self._lacking(self._notebook | own)

    def blobs_at_hand(self, wanted: Iterable[bytes], sources: Mapping[bytes, blobs.Source]) -> dict[bytes, bytes]:
        """Copies, since a patch may overwrite the memory that a source reads."""
        here = (digest for digest in wanted if digest in self._saved or digest in sources)
        return {digest: self._saved[digest] if digest in self._saved else sources[digest].read() for digest in here}

    def patch(self, records: Records, contents: Mapping[bytes, bytes]) -> None:
        # Nobody has the earlier bytes of an own value that this rank itself has changed, say in a thread. It stays.
        records = {key: r for key, r in records.items() if all(blob.digest in contents for blob in r.blobs)}
        patch = Patch(self._table, records, blobs.Reader(contents, {}, {}))
        streams = setting_table.random_states()
        try:
            patch.prepare()
        except PatchError as error:
            raise NbddpError(
                f"`{error.name}` could not be rebuilt from another rank's ({error.__cause__!r}). Make it in a %%ddp "
                "cell that runs on every rank."
            ) from error
        patch.finish(None)
        setting_table.apply(streams)  # unpickling may have drawn numbers, on this rank alone

    def _must_be_set_aside(self, key: int) -> bool:
        entry, wanted = self._table.entries.get(key), self._notebook.get(key)
        if key in self._set_aside or not (entry and entry.record and wanted) or wanted.same(entry.record):
            return False
        if wanted.kind is Kind.OPAQUE:
            return False
        is_fixed = bool((wanted.traits | entry.record.traits) & Trait.FIXED)
        return is_fixed or not wanted.same_shell(entry.record) or _is_harmed_by_a_loan(entry.obj, entry.record)

    def _lacking(self, values: Records) -> Records:
        entries = self._table.entries
        wanted: Records = {}
        pending = [key for key in values if isinstance(key, str) or key in entries]
        while pending:
            key = pending.pop()
            if key in wanted or key not in values:
                continue
            if values[key].kind is Kind.OPAQUE and key in entries:
                continue  # each rank keeps its own of what cannot be pickled
            wanted[key] = values[key]
            pending += values[key].refs
        # A scan's changes are what a table lacks, with the holders of the objects that must be made anew.
        difference = Scan(self._table, 0)
        difference.records = _unwrapped(wanted, entries.keys())
        lacking = difference.changes()
        return lacking | {key: difference.records[key] for key in self._to_rehash(lacking, difference)}

    def _to_rehash(self, lacking: Records, difference: Scan) -> set[Key]:
        """The dicts and sets with a member that is about to be patched, and whose hash may then be another."""
        entries = self._table.entries

        def is_hashed_by_value(key: Key) -> bool:
            if key not in entries or difference.records[key].kind is not Kind.OBJECT:
                return False
            method: Any = type(entries[key].obj).__hash__
            return method not in (None, object.__hash__)

        changing = set(filter(is_hashed_by_value, lacking))
        parents = difference.parents() if changing else {}
        holders: set[Key] = set()
        while changing:
            met = {parent for key in changing for parent in parents.get(key, ()) if isinstance(parent, int)} - holders
            holders |= met
            changing = set(filter(is_hashed_by_value, met))
        return {key for key in holders & entries.keys() if issubclass(type(entries[key].obj), dict | set)}


def _is_harmed_by_a_loan(obj: Any, record: Record) -> bool:
    """Whether patching it to another's value and back would leave it, or what it shares memory with, changed."""
    if record.kind is Kind.STORAGE:  # the memory is an array's or a file's, and may be read-only
        return not obj.resizable()
    if record.kind is Kind.OBJECT and not record.traits & Trait.TRAINABLE:  # its state may leave out an open file
        return any(getattr(type(obj), name, None) is not getattr(object, name, None) for name in _STATE_METHODS)
    return record.kind is Kind.BULK  # refilling it replaces its members with copies


def is_spare(key: Key) -> bool:
    return isinstance(key, int) and key < 0


def _spare(key: int) -> int:
    """No scan makes a negative key."""
    return ~key


def _unwrapped(records: Records, present: Iterable[Key]) -> Records:
    """A rank that took no part in wrapping a model gets the plain one: it may not be in the wrapper's group."""
    wrappers = {key for key, record in records.items() if record.kind is Kind.WRAPPER}.difference(present)
    if not wrappers:
        return records
    plain: dict[Key, Key] = {}
    for wrapper in wrappers:
        inner = wrapper
        while inner in wrappers:
            inner = records[inner].refs[0]
        plain[wrapper] = inner
    return {key: record.renamed(plain) for key, record in records.items() if key not in wrappers}

"""Which records a patch applies, in what order, and the variable that each belongs to. Runs on both sides.

It works on records alone, and changes no object.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

from nbddp._objects.table import Table
from nbddp._protocol.records import Key, Kind, Record

_CODE = (Kind.CLASS, Kind.FUNCTION)


class Plan:
    def __init__(self, table: Table, records: dict[Key, Record], lookup: Callable[[Key], Record] | None) -> None:
        """It adds to `records`. `lookup` gives those of the objects that the table lacks."""
        self._table, self._records, self._lookup = table, records, lookup

    def steps(self) -> list[Key]:
        records, table = self._records, self._table
        for key, (record, originals) in table.copiers.items():
            if key not in records and not self.reach(originals, names=False).keys().isdisjoint(records):
                records[key] = record
        roots = [key for key in records if isinstance(key, str) or key in table.entries]
        order = self._order([*roots, *records], names=True)
        # Unpickling an instance may run its class's methods, which may use modules and constants by name.
        simple = [key for key in order if isinstance(key, str) and not records[key].refs]
        code = self._order([key for key in order if records[key].kind in _CODE], names=False)
        return list(dict.fromkeys([*simple, *code, *order]))

    def unwraps(self, key: Key) -> bool:
        """Whether it is a wrapper that the ranks made, in whose place the notebook gets what it wraps."""
        return self._table.in_notebook and key not in self._table.entries and self._records[key].kind is Kind.WRAPPER

    def reach(self, roots: Iterable[Key], names: bool) -> dict[Key, Key]:
        """What they will lead to after the patch, each with the nearest root. `names` follows code to its globals."""
        found = {root: root for root in roots}
        pending = list(found)
        for key in pending:
            record = self._record(key)
            for ref in record.refs if record else ():
                if ref not in found and (names or isinstance(ref, int)):
                    found[ref] = found[key]
                    pending.append(ref)
        return found

    def name_of(self, key: Key) -> str:
        """The nearest variable that leads to an object."""
        name = self._variables.get(key)
        return name.lstrip("@").replace(":", ".") if isinstance(name, str) else "a value"

    @functools.cached_property
    def _variables(self) -> dict[Key, Key]:
        names = sorted({key for key in (*self._table.entries, *self._records) if isinstance(key, str)})
        return self.reach(sorted(names, key=lambda name: name[0] in "@_"), names=False)

    def _record(self, key: Key) -> Record | None:
        entry = self._table.entries.get(key)
        return self._records.get(key) or (entry.record if entry else None)

    def _needs(self, key: Key, names: bool) -> Iterator[Key]:
        """What should be patched before `key`. It fetches the records of the objects that this side lacks."""
        record, records = self._record(key), self._records
        if record is None:
            return
        for ref in record.refs[:1] if self.unwraps(key) else record.refs:
            entry = self._table.entries.get(ref)
            unknown = isinstance(ref, int) and entry is None and ref not in records
            if unknown and self._lookup and key in records:
                records[ref] = self._lookup(ref)
            if ref in records and (names or isinstance(ref, int)):
                yield ref
            elif names and entry and entry.record and entry.record.kind in (*_CODE, Kind.NAME, Kind.CELL):
                yield ref  # code that is here already may use a name that is only now arriving

    def _order(self, roots: Iterable[Key], names: bool) -> list[Key]:
        """Children before parents, as far as cycles allow."""
        order: list[Key] = []
        seen: set[Key] = set()
        stack: list[tuple[Key | None, Iterator[Key]]] = [(None, iter(roots))]
        while stack:
            key, children = stack[-1]
            for child in children:
                if child not in seen:
                    seen.add(child)
                    if (record := self._records.get(child)) and not record.refs:
                        order.append(child)
                        continue
                    stack.append((child, self._needs(child, names)))
                    break
            else:
                stack.pop()
                if key is not None and key in self._records:
                    order.append(key)
        return order

"""`nbddp.per_rank` in an exported script's processes. There is no pool to ask, so values are collected as a cell ends.

As in a notebook they are on the CPU and unwrapped, and their classes and functions are the process's own.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nbddp._errors import NbddpError
from nbddp._export.runtime import scanning
from nbddp._export.runtime.group import Group
from nbddp._objects.buffers import blobs
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import Entry, Namespace, Table

_VALUE = "@value"


class PerRank:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._group = namespace, group
        self._values: dict[str, list[Any]] = {}

    def __call__(self, name: str) -> list[Any]:
        if name not in self._values:
            raise NbddpError(
                f"per_rank({name!r}): some rank has no variable `{name}`, or it was not collected. "
                f"Bind it on every rank, and pass per_rank={name!r} to the `ddp_cell()` before."
            )
        return list(self._values[name])

    def collect(self, names: Collection[str]) -> None:
        bound = self._group.common(self._namespace.keys() & names) if names else set()
        self._values = {name: self._gather(name) for name in sorted(bound)}

    def _gather(self, name: str) -> list[Any]:
        common = sorted(self._group.common(scanning.definitions(self._namespace)))
        table = self._table_of(common, in_notebook=False)
        table.namespace.set(_VALUE, self._namespace[name])
        scan = Scan(table, 0)
        scan.seen.update(table.entries)
        with scanning.as_rank(self._group.device):
            scanning.visit(scan, [_VALUE])
            scanning.leave_unpicklable(scan)
        own = scan.records, {digest: source.read() for digest, source in scan.sources_of(scan.records).items()}
        values = []
        for records, contents in self._group.gather(own):
            table = self._table_of(common, in_notebook=True)
            patch = Patch(table, records, blobs.Reader(contents, {}, {}))
            patch.prepare()
            patch.finish(None)
            values.append(table.namespace.get(_VALUE))
        return values

    def _table_of(self, definitions: list[str], in_notebook: bool) -> Table:
        """A table in which the definitions that all ranks have go by the same keys."""
        table = Table(Namespace(self._namespace), in_notebook=in_notebook)
        for key, name in enumerate(definitions, 1):
            table.put(key, Entry(self._namespace[name], None))
        return table

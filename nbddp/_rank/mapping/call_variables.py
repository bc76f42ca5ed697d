"""The variables that the calls of a map see on a rank: the notebook's, in a table apart from the rank's own.

The rank's own are set aside meanwhile, and never touched. What a call has changed is thrown away with all that holds
it, and made again from its records. Patching it back would keep what pickling does not see, such as frameworks' hooks.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nbddp._compat.pytorch import cuda
from nbddp._objects.buffers import blobs
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import UNBOUND, Namespace
from nbddp._process_state.libraries.following import PREFIX
from nbddp._protocol.channel import File
from nbddp._protocol.records import Key, Record
from nbddp._rank.variable_sync import Variables


class CallVariables(Variables):
    def __init__(self, own: Namespace) -> None:
        super().__init__(Namespace(own.variables, own.hidden))
        #: What every call starts from.
        self._records: dict[Key, Record] = {}
        self._reader = blobs.Reader({}, {}, {})
        #: The keys that have come for the present call alone.
        self._of_call: set[Key] = set()
        #: The rank's own values of the modules' attributes that the notebook's have replaced.
        self._replaced: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_place_of_own(self) -> Iterator[None]:
        """In the same dict, since pickle and the user's modules know it as `__main__`."""
        variables = self.namespace.variables
        own = dict(variables)
        self._unbind_all_but(())
        try:
            yield
        finally:
            for handle in self.step_hooks:
                handle.remove()
            self.table.drop(list(self.table.entries))
            for name in variables.keys() - own.keys():
                del variables[name]
            variables.update(own)
            for name, value in self._replaced.items():
                self.namespace.set(name, value)

    def start_from(self, data: bytes, files: Sequence[File]) -> None:
        changes, self._reader = self.unpack(data, files)
        self._records = dict(changes.records)

    def begin_call(self, data: bytes, files: Sequence[File]) -> None:
        """Make the variables the notebook's again, and add one item's."""
        self._drop_changed()
        changes, reader = self.unpack(data, files)
        records = dict(changes.records)
        self._of_call = set(records)
        records |= {key: record for key, record in self._records.items() if key not in self.table.entries}
        self._make(records, reader)
        self._before = self.identities()
        if cuda.on_gpu():
            self.follow_moves()

    def supply(self, data: bytes, files: Sequence[File], names: Iterable[str]) -> None:
        changes, reader = self.unpack(data, files)
        records = {key: record for key, record in changes.records if key not in self.table.entries}
        self._of_call.update(records)
        self._make(records, reader)

    def _make(self, records: dict[Key, Record], reader: blobs.Reader) -> None:
        for key in records:
            if isinstance(key, str) and ":" in key:
                self._replaced.setdefault(key, self.namespace.get(key))
        common: Any = self._reader
        both = (ChainMap(getattr(reader, part), getattr(common, part)) for part in ("inline", "places", "files"))
        needed = [key for key in records if isinstance(key, str) and not key.startswith(PREFIX)]
        patch = Patch(self.table, records, blobs.Reader(*both), needed=needed)
        patch.prepare()
        self.finish(patch)

    def _drop_changed(self) -> None:
        table = self.table
        for key in self._of_call:
            if isinstance(key, str) and ":" not in key:
                self.namespace.set(key, UNBOUND)
        table.drop(self._of_call)
        self._unbind_all_but(self._records)
        scan = Scan(table, next(self.epochs))
        scan.visit(list(table.entries), only=table.entries)
        changed = [key for key, record in scan.records.items() if not record.same(table.entries[key].record)]
        if changed:
            table.drop(self._with_holders(changed))

    def _with_holders(self, keys: list[Key]) -> set[Key]:
        """Code holds no variable: it looks its names up when it runs."""
        holders: dict[Key, list[Key]] = {}
        as_made = ((key, entry.record) for key, entry in self.table.entries.items() if entry.record)
        for key, record in itertools.chain(self._records.items(), as_made):
            for ref in record.refs:
                if isinstance(ref, int):
                    holders.setdefault(ref, []).append(key)
        found: set[Key] = set()
        while keys:
            found.add(key := keys.pop())
            keys += holders.pop(key, ())
        return found

    def _unbind_all_but(self, kept: Any) -> None:
        for name in self.namespace.user_names():
            if name not in kept and not (name.startswith("__") and name.endswith("__")):
                del self.namespace.variables[name]

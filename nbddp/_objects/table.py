"""One process's half of the shared state: its namespace, and the objects that the other side knows by key.

Runs on both sides. The table holds its objects strongly: a cell may change an object and then drop it, while the
notebook still has an alias that must see the change.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbddp._protocol.records import Key, Record

#: Each rank has its own, and they never travel under these names.
PROVIDED = ("rank", "local_rank", "world_size", "device")
#: The value of a name that is not bound.
UNBOUND: Any = object()


class Namespace:
    """The notebook's variables, nbddp's own ("@result") and attributes assigned to modules ("config:LR")."""

    def __init__(self, variables: dict[str, Any], hidden: Mapping[str, Any] | None = None) -> None:
        self.variables = variables
        self.hidden = hidden if hidden is not None else {}
        self._own: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if ":" in name:
            owner, attribute = _owner_of(name, load=False)
            if isinstance(owner, type):  # what it inherits is not its own
                return vars(owner).get(attribute, UNBOUND)
            return getattr(owner, attribute, UNBOUND)
        value = (self._own if name.startswith("@") else self.variables).get(name, UNBOUND)
        if name in PROVIDED or (name.startswith("__") and name.endswith("__") and len(name) > 4):
            return UNBOUND
        if name in ("get_ipython", "exit", "quit", "open") and self.hidden.get(name) is value:
            return UNBOUND  # every process has its own
        return value

    def set(self, name: str, value: Any) -> None:
        home = self._own if name.startswith("@") else self.variables
        if value is UNBOUND and self.get(name) is UNBOUND:
            return
        if ":" in name and value is UNBOUND:
            delattr(*_owner_of(name, load=False))
        elif ":" in name:
            setattr(*_owner_of(name, load=True), value)
        elif value is UNBOUND:
            del home[name]
        else:
            home[sys.intern(name)] = value

    def own(self, prefix: str) -> dict[str, Any]:
        return {name: value for name, value in self._own.items() if name.startswith(prefix)}

    def user_names(self) -> list[str]:
        hidden = self.hidden
        return [
            name
            for name, value in list(self.variables.items())
            if hidden.get(name, UNBOUND) is not value and isinstance(name, str) and name.isidentifier()
        ]


def _owner_of(name: str, load: bool) -> tuple[Any, str]:
    module, _, path = name.partition(":")
    owner = importlib.import_module(module) if load else sys.modules.get(module)
    *classes, attribute = path.split(".")
    for part in classes:
        owner = getattr(owner, part, None)
    return owner, attribute


@dataclass(slots=True)
class Entry:
    obj: Any
    #: How this process encoded the object when the two sides last agreed on it. None if it has not been sent.
    record: Record | None
    #: The object was made here while patching another (a copy by `__setstate__`), so the other side lacks its key.
    private: bool = False


class Table:
    def __init__(self, namespace: Namespace, *, in_notebook: bool) -> None:
        self.namespace = namespace
        self.in_notebook = in_notebook
        self.entries: dict[Key, Entry] = {}
        self.keys: dict[int, int] = {}  # by id(obj)
        #: Objects whose `__setstate__` has copied some of their parts here: the record that each came as, and the keys
        #: of those parts. When the parts are patched, the copies follow only if the record is applied again.
        self.copiers: dict[Key, tuple[Record, set[Key]]] = {}

    def put(self, key: Key, entry: Entry) -> None:
        old = self.entries.get(key)
        self.entries[key] = entry
        if isinstance(key, int):
            if old:
                self.keys.pop(id(old.obj), None)
            self.keys[id(entry.obj)] = key

    def drop(self, keys: Iterable[Key]) -> None:
        """Forget these keys, and the private objects under them."""
        pending = list(keys)
        while pending:
            key = pending.pop()
            self.copiers.pop(key, None)
            if entry := self.entries.pop(key, None):
                if isinstance(key, int):
                    self.keys.pop(id(entry.obj), None)
                pending += self.private_among(entry.record.refs if entry.record else ())

    def private_among(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if (entry := self.entries.get(key)) and entry.private]

    def rename(self, keys: Mapping[Any, Any]) -> None:
        moved = {keys[key]: self.entries.pop(key) for key in keys if key in self.entries}
        for key, entry in moved.items():
            self.put(key, entry)
        for entry in self.entries.values():
            if entry.record and not keys.keys().isdisjoint(entry.record.refs):
                entry.record = entry.record.renamed(keys)

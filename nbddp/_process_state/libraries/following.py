"""One change to a library, as the kernel finds it and as a rank repeats it.

A rank remembers what it had there, and puts that back when the notebook does.
"""

from __future__ import annotations

import collections
import functools
import importlib
import json
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbddp import _host
from nbddp._compat.interpreter import silenced
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Namespace

_log = logging.getLogger(__name__)

#: The item that lists the imports, and the beginning of the names of the variables that carry changes.
IMPORTS, PREFIX = "imports", "@library "
#: How something is held: by a module, a class or an object; by a dict; by a list or a set.
ATTRIBUTE, ITEM, MEMBER = "attribute", "item", "member"
#: A module's name, and then steps of how and under which key.
Path = tuple[Any, ...]


class Difference(NamedTuple):
    #: The way to the holder.
    path: Path
    how: str
    key: Any
    old: Any
    new: Any

    @property
    def place(self) -> object:
        return self.path, self.how, self.key

    @property
    def label(self) -> str:
        return _label(self.path, self.how, self.key)

    @property
    def change(self) -> tuple[Any, ...]:
        """What travels. Without a value, the key is to be removed."""
        return self.path, self.how, self.key, *(() if self.new is UNBOUND else (self.new,))


def _label(path: Path, how: str, key: Any) -> str:
    steps = [*path[1:], (how, key)] if how == ATTRIBUTE else path[1:]
    return f"{path[0]}:" + "".join(f".{key}" if how == ATTRIBUTE else f"[{key!r}]" for how, key in steps)[1:]


class Follower:
    """On a rank."""

    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._wanted: list[str] = []
        self._applied: dict[str, tuple[Any, Callable[[], object]]] = {}

    def take(self, items: Mapping[str, bytes]) -> None:
        if IMPORTS in items:
            self._wanted = json.loads(items[IMPORTS])

    def missing(self) -> list[str]:
        return [name for name in self._wanted if name not in self._tried and name not in sys.modules]

    def import_missing(self) -> None:
        """The notebook has shown their banners and warnings already."""
        for name in self.missing():
            try:
                with silenced():
                    importlib.import_module(name)
            except (Exception, SystemExit):  # another machine may lack it. A cell that needs it will say so
                _log.debug("cannot import %s", name, exc_info=True)
            self._tried.add(name)

    def follow(self, namespace: Namespace) -> None:
        wanted = namespace.own(PREFIX)
        for name in [name for name, (change, _) in self._applied.items() if wanted.get(name) is not change]:
            self._applied.pop(name)[1]()
        for name in sorted(wanted.keys() - self._applied.keys(), key=lambda name: int(name.removeprefix(PREFIX))):
            self._applied[name] = wanted[name], _try(wanted[name])


def _try(change: Any) -> Callable[[], object]:
    """Returns what undoes it."""
    if type(change) is tuple:  # or else a stand-in, for one whose own library is missing here
        path, how, key, *value = change
        try:
            if value and type(value[0]) is Remote:
                raise TypeError("its new value could not be rebuilt there")
            holder = functools.reduce(_step, path[1:], importlib.import_module(path[0]))
            return _add(holder, *value) if how == MEMBER else _replace(holder, how, key, *value)
        except ImportError:
            _log.debug("%s is missing here, so no code can tell how it was changed", path[0])
        except (AttributeError, LookupError, TypeError) as error:
            label = _label(path, how, key).replace(":", ".")
            _host.current.notice(f"the notebook has changed `{label}`, and the ranks cannot follow: {error}.")
    return lambda: None


def _step(holder: Any, step: tuple[str, Any]) -> Any:
    return getattr(holder, step[1]) if step[0] == ATTRIBUTE else holder[step[1]]


def _add(holder: Any, member: Any) -> Callable[[], object]:
    if member in holder:
        return lambda: None
    (holder.add if isinstance(holder, set) else holder.append)(member)
    return lambda: member in holder and holder.remove(member)


def _replace(holder: Any, how: str, key: Any, value: Any = UNBOUND) -> Callable[[], object]:
    """What the library's own `__setattr__` or `__setitem__` does has been found too, so they are passed by."""
    table = holder if how == ITEM else vars(holder)
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    old = table.get(key, UNBOUND) if isinstance(holder, type) else base.get(table, key, UNBOUND)
    put, remove = (type.__setattr__, type.__delattr__) if isinstance(holder, type) else (base.__setitem__, base.pop)
    target = holder if isinstance(holder, type) else table
    if value is not UNBOUND:
        put(target, key, value)
    elif old is not UNBOUND:
        remove(target, key)
    return functools.partial(_replace, holder, how, key, old)

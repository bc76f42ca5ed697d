"""Reads and replaces the objects that another holds, for `View`. Runs in an exported script's processes.

It looks only into what is no more than its members or its attributes, so it runs none of the user's code.
"""

from __future__ import annotations

import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.pytorch.compiled import compiled_from
from nbddp._export.runtime.scanning import is_of_one_process
from nbddp._objects.kinds.base import ATOMS

Items = list[tuple[Any, Any]]

#: In a longer container only the two ends are looked at, unless something there needs replacing.
_MOST_SEARCHED = 5_000
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_COLLECTIONS = (list, deque, set)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


class _Plain:
    pass


class Replacement:
    """Passes all that some variables hold, at any depth, through `replace`. Each object is passed once."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self._replace = replace
        #: By id: each object, and what stands for it.
        self.met: dict[int, tuple[Any, Any]] = {}
        self._pending: list[Any] = []

    def through(self, namespace: dict[str, Any], names: Iterable[str], also: Iterable[Any] = ()) -> None:
        for name in sorted(namespace.keys() & names):
            namespace[name] = self._swap(namespace[name])
        for obj in also:
            self._swap(obj)
        while self._pending:  # not by recursion, since data may be deep
            self._rewrite(self._pending.pop())

    def _swap(self, obj: Any) -> Any:
        if type(obj) in ATOMS:
            return obj
        if id(obj) not in self.met:
            new = self._replace(obj)
            if new is not obj and issubclass(type(new), torch.nn.Module):
                self._swap(new)
            elif new is obj and issubclass(type(obj), tuple):
                new = self._rewrite(obj)
            elif new is obj:
                self._pending.append(obj)
            self.met[id(obj)] = obj, new
        return self.met[id(obj)][1]

    def _rewrite(self, obj: Any) -> Any:
        old = items(obj)
        if len(old) > _MOST_SEARCHED and all(self._swap(value) is value for _, value in (old[0], old[-1])):
            return obj
        new = [(self._swap(key), self._swap(value)) for key, value in old]
        unchanged = all(a is c and b is d for (a, b), (c, d) in zip(old, new, strict=True))
        return obj if unchanged else refilled(obj, new)


def searched(obj: Any) -> Items:
    found = items(obj)
    return found if len(found) <= _MOST_SEARCHED else []


def items(obj: Any) -> Items:
    """What it holds, each under its key, name or position."""
    cls = type(obj)
    if cls in _MAPPINGS:
        return list(obj.items())
    if cls in _COLLECTIONS or issubclass(cls, tuple):
        return list(enumerate(obj))
    if issubclass(cls, type):
        own = vars(obj).items() if obj.__module__ == "__main__" and cls.__module__ in ("builtins", "abc") else ()
        return [(name, value) for name, value in own if not name.startswith("__") and _is_data(value)]
    if not _is_only_its_dict(cls) or is_of_one_process(obj) or unwrapped(obj) is not obj:
        return []
    return list(vars(obj).items())


def refilled(obj: Any, new: Items) -> Any:
    """Give it these in place of its `items`. Returns it, or for a tuple, a new one."""
    cls, values = type(obj), [value for _, value in new]
    if issubclass(cls, tuple):
        return getattr(obj, "_make", cls)(values)
    if issubclass(cls, type):
        for name, value in new:
            setattr(obj, name, value)
    elif cls in _COLLECTIONS:
        obj.clear()
        (obj.update if cls is set else obj.extend)(values)
    else:
        mapping = obj if cls in _MAPPINGS else vars(obj)
        mapping.clear()
        mapping.update(dict(new))
    return obj


def unwrapped(obj: Any) -> Any:
    """What is inside its DDP and compiled wrappers, if it has any."""
    if issubclass(type(obj), DistributedDataParallel):
        return unwrapped(obj.module)
    compiled = callable(obj) and compiled_from(obj)
    return unwrapped(compiled[0]) if compiled else obj


def _is_data(value: Any) -> bool:
    return not hasattr(type(value), "__get__")


def _is_only_its_dict(cls: type) -> bool:
    if cls is types.SimpleNamespace:
        return True
    has_state_in_c = cls.__basicsize__ > _Plain.__basicsize__ or cls.__itemsize__
    if has_state_in_c or not cls.__dictoffset__ or issubclass(cls, torch.Tensor):
        return False
    if issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
        return True
    usual = all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
    return usual and cls.__hash__ in (None, object.__hash__)

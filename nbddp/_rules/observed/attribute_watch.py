"""Sees attributes being set, through a `__setattr__` that an object's class has for the length of one plain cell."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable
from typing import Any

#: The writes to a class's instances after which it is left alone, so that a long loop runs at its own speed.
MOST_WRITES = 500


class AttributeWatch:
    def __init__(self, seen: Callable[[Any, str], None]) -> None:
        self._seen = seen
        self._hooks: dict[type, _Hook] = {}

    def add(self, obj: Any) -> None:
        cls = type(obj)
        if cls not in self._hooks:
            hook = _Hook(cls, self._seen)
            with contextlib.suppress(TypeError):  # a class that is written in C
                type.__setattr__(cls, "__setattr__", hook)
                self._hooks[cls] = hook

    def covers(self, obj: Any) -> bool:
        """Whether it has seen every write to the object so far."""
        return type(obj) in self._hooks and self._hooks[type(obj)].left > 0

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


class _Hook:
    def __init__(self, cls: type, seen: Callable[[Any, str], None]) -> None:
        self._cls, self._seen, self.left = cls, seen, MOST_WRITES
        self._own = vars(cls).get("__setattr__")

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return self if obj is None else types.MethodType(self, obj)

    def __call__(self, obj: Any, name: str, value: Any) -> None:
        __tracebackhide__ = True
        if self._own is None:
            super(self._cls, obj).__setattr__(name, value)  # type: ignore[arg-type]
        else:
            self._own.__get__(obj, type(obj))(name, value)
        self._seen(obj, name)
        self.left -= 1
        if self.left <= 0:
            self.remove()

    def remove(self) -> None:
        if vars(self._cls).get("__setattr__") is not self:  # the cell has put its own there
            return
        if self._own is None:
            type.__delattr__(self._cls, "__setattr__")
        else:
            type.__setattr__(self._cls, "__setattr__", self._own)

    def __reduce__(self) -> Any:
        """The cell may pickle its class by value, as joblib and dill do. The copy must not need nbddp."""
        inherited = (vars(base)["__setattr__"] for base in self._cls.__mro__[1:] if "__setattr__" in vars(base))
        return operator.getitem, ([self._own or next(inherited)], 0)

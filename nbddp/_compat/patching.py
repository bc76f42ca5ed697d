"""How a library's functions are wrapped. Runs in every process; a `Feature` row says what is wrapped, and why.

A wrapper keeps the name and home of what it wraps, so it is pickled as the original is.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

#: Prefixes of the modules in which `everywhere` looks for aliases. Frameworks add theirs.
IMPORTERS = ["torch.distributed"]
_before: dict[str, str | None] = {}


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Have `owner.name(...)` call `replacement(original, ...)`. Returns the function that undoes this.

    A method's `self` is the first of the arguments. A class method's class is not: the original comes bound to it.
    """
    original = getattr(owner, name)
    as_stored = inspect.getattr_static(owner, name, original)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    @functools.wraps(original)
    def patched_on_class(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(as_stored.__get__(None, cls), *args, **kwargs)

    was_its_own = name in vars(owner)
    if isinstance(owner, type) and isinstance(as_stored, classmethod):
        setattr(owner, name, classmethod(patched_on_class))
    elif isinstance(owner, type) and isinstance(as_stored, staticmethod):
        setattr(owner, name, staticmethod(patched))
    else:
        setattr(owner, name, patched)
    return lambda: setattr(owner, name, as_stored) if was_its_own else delattr(owner, name)


def everywhere(package: Any, function: str, replacement: Callable[..., Any]) -> None:
    """The notebook's function travels by the name of its home, and libraries may have imported it already."""
    original = getattr(package, function)
    around(package, function, replacement)
    importers = tuple(IMPORTERS)
    for name, module in list(sys.modules.items()):
        for alias, value in list(getattr(module, "__dict__", {}).items()) if f"{name}.".startswith(importers) else ():
            if value is original:
                setattr(module, alias, getattr(package, function))


def for_this_cell(*variables: str) -> Callable[..., Any]:
    """A replacement for a function that sets these variables, which would otherwise go on to the notebook."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = {name: os.environ.get(name) for name in variables}
        try:
            return original(*args, **kwargs)
        finally:
            for name, value in before.items():
                if os.environ.get(name) != value:
                    _before.setdefault(name, value)

    return call


def restore_environment() -> None:
    while _before:
        name, value = _before.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

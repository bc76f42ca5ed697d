"""How a rank changes a library's methods. One that this release of the library lacks is left alone."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_IMPORTERS = ("torch.distributed", "transformers.", "accelerate.")
_before: dict[str, str | None] = {}


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have `owner.name(...)` call `replacement(original, ...)`."""
    if owner is not None and (original := getattr(owner, name, None)):

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, staticmethod(patched) if isinstance(vars(owner).get(name), staticmethod) else patched)


def everywhere(package: Any, function: str, replacement: Callable[..., Any]) -> None:
    """The notebook's function travels by the name of its home, and libraries may have imported it already."""
    original = getattr(package, function)
    around(package, function, replacement)
    for name, module in list(sys.modules.items()):
        for alias, value in list(getattr(module, "__dict__", {}).items()) if name.startswith(_IMPORTERS) else ():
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

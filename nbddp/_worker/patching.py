"""How a rank changes a library's methods. One that this release of the library lacks is left alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

_before: dict[str, str | None] = {}


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have `owner.name(...)` call `replacement(original, ...)`."""
    if owner is not None and (original := getattr(owner, name, None)):

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, staticmethod(patched) if isinstance(vars(owner).get(name), staticmethod) else patched)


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

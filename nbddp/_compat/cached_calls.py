"""Reads and adds the entries of a `functools.lru_cache`, which hides them in C. Runs in every process."""

from __future__ import annotations

import functools
import gc
from collections.abc import Mapping
from typing import Any

from nbddp._compat.features import Feature

#: The positional arguments, and the keywords as pairs.
Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]


def _entries(function: Any) -> dict[Call, Any]:
    """The collector sees a bounded cache's keys and results in turn, and then the dict that every cache has."""
    parts = [part for part in gc.get_referents(function) if part is not type(function)]
    end = max(index for index, part in enumerate(parts) if type(part) is dict and part is not vars(function))
    pairs = list(parts[end].items())
    if function.cache_parameters()["maxsize"] is not None and pairs:
        step = end // len(pairs)
        pairs = list(zip(parts[0:end:step], parts[1:end:step], strict=False))
    return {_call_of(key): result for key, result in pairs}


def _call_of(key: Any) -> Call:
    """A key is a lone number or string; or the arguments, a bare `object()`, and keywords and values in turn."""
    if type(key) is not tuple:
        return (key,), ()
    mark = next((index for index, part in enumerate(key) if type(part) is object), len(key))
    return key[:mark], tuple(zip(key[mark + 1 :: 2], key[mark + 2 :: 2], strict=False))


def _add_entries(function: Any, entries: Mapping[Call, Any]) -> None:
    """Only a call makes an entry, so for that moment the function's code just returns the result."""
    inner, answer = function.__wrapped__, (lambda *args, **kwargs: "results".pop()).__code__  # type: ignore[attr-defined]
    code = inner.__code__
    try:
        for (args, keywords), result in entries.items():
            constants = tuple([result] if value == "results" else value for value in answer.co_consts)
            inner.__code__ = answer.replace(co_consts=constants, co_freevars=code.co_freevars)
            function(*args, **dict(keywords))
    finally:
        inner.__code__ = code


def _probe() -> bool:
    wanted: dict[Call, Any] = {((), ()): {}, ((1,), ()): 1, ((1.5, "a"), (("b", 2),)): None}
    for size in (None, 8):
        function = functools.lru_cache(size)(lambda *args, **kwargs: wanted)
        _add_entries(function, wanted)
        if _entries(function) != wanted:
            return False
    return True


_ENTRIES = Feature("Copying a cached function's results", "functools", "each process works out its own", probe=_probe)


def entries(function: Any) -> dict[Call, Any]:
    return _entries(function) if _ENTRIES.holds else {}


def add_entries(function: Any, new: Mapping[Call, Any]) -> None:
    """It must wrap a function that is written in Python."""
    if new and _ENTRIES.holds:
        _add_entries(function, new)

"""What `functools.cache` and `lru_cache` hold. Runs wherever objects are scanned or patched.

Clearing a cache anywhere clears it everywhere. The notebook's few entries go to the ranks, so a cached object is the
same object there. What a rank adds is its own, as each has its own samples and devices, unless the function takes no
arguments. An entry that does not travel is only worked out again.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterable
from typing import Any

from nbddp._compat import cached_calls
from nbddp._objects.kinds import handles
from nbddp._objects.kinds.base import ATOMS, Handler, Parts, Patching, Scanning
from nbddp._protocol.records import Kind, Record

CACHED_FUNCTION = type(functools.lru_cache(len))
#: A cache with more entries than this is a table of results, and a record for each would slow every cell.
_MOST_ENTRIES = 64
_OF_THE_PROCESS = re.compile(r"(?i)rank|world_size|device|cuda|environ|getenv|getpid|dist$|distributed|is_main")


class Contents:
    """It takes the place of the function's `cache_clear`, since clearing an empty cache would leave no trace."""

    def __init__(self, function: Any) -> None:
        self.function, self.clears = function, 0
        #: The entries that the other side has too.
        self.shared: dict[cached_calls.Call, Any] = {}

    def __call__(self) -> None:
        CACHED_FUNCTION.cache_clear(self.function)
        self.clears, self.shared = self.clears + 1, {}

    def __reduce__(self) -> Any:
        return contents_of, (self.function,)

    def travelling(self, in_notebook: bool) -> dict[cached_calls.Call, Any]:
        function = self.function.__wrapped__
        if type(function) is not types.FunctionType or _OF_THE_PROCESS.search(" ".join(function.__code__.co_names)):
            return {}
        if not in_notebook and function.__code__.co_argcount + function.__code__.co_kwonlyargcount:
            return self.shared
        if self.function.cache_info().currsize > _MOST_ENTRIES:
            return {}
        entries = cached_calls.entries(self.function)
        return {
            call: result
            for call, result in sorted(entries.items(), key=lambda entry: _spelling(entry[0]))
            if _spelling(call) and (self.shared.get(call) is result or handles.can_be_pickled(result))
        }


def _spelling(call: Any) -> str:
    """Empty unless it is made of numbers and strings, which mean the same in any process."""

    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else type(value) in ATOMS

    return repr(call) if is_plain(call) else ""


def contents_of(function: Any) -> Contents:
    contents = vars(function).get("cache_clear")
    if type(contents) is not Contents or contents.function is not function:
        contents = function.cache_clear = Contents(function)
    return contents


def reduce(function: Any) -> tuple[Any, ...]:
    shell = (function.__wrapped__, *function.cache_parameters().values())
    return _cached, shell, {"cache_clear": contents_of(function)}


def _cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


class _Contents(Handler):
    takes_objects = True

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        obj.shared = obj.travelling(scan.table.in_notebook)
        return Parts(Kind.OBJECT, obj.__reduce__(), self.state_of(obj))

    def state_of(self, obj: Any) -> Any:
        return obj.clears, tuple(obj.shared.items())

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        def replace() -> None:
            obj()
            obj.clears, obj.shared = state[0], dict(state[1])
            cached_calls.add_entries(obj.function, obj.shared)

        patch.at_end(replace, last=True)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return ((f".<result for {call[0]!r}>", result) for call, result in obj.shared.items())


CONTENTS = _Contents()

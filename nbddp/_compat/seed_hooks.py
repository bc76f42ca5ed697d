"""Wraps the functions that seed the global random streams, since a state cannot tell seeding from having drawn numbers.

Runs in the kernel, on ranks and in scripts. A wrapper does just what its original does and then reports it. No library
is imported to be watched.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

#: A module, and the name of a seeding function in it. These names are all public.
Place = tuple[str, str]

#: By id: the seeding functions that have been wrapped, and their wrappers, each with the name that it travels by.
travels_as: dict[int, tuple[Any, Place]] = {}
#: By id: while a watch is on, what to call for code that holds a seeding function from before it was wrapped.
unwrapped: dict[int, Callable[[], None]] = {}


class SeedWatch:
    def __init__(self) -> None:
        self._originals: dict[Place, Any] = {}

    def watch(self, places: Iterable[Place], seeded: Callable[[], None]) -> None:
        """Passes over those that it watches already, and those whose module is not imported."""
        for place in places:
            module, name = place
            if place not in self._originals and sys.modules.get(module):
                original = self._originals[place] = getattr(sys.modules[module], name)
                setattr(sys.modules[module], name, _wrap(original, place, seeded))

    def stop(self) -> None:
        for (module, name), original in self._originals.items():
            setattr(sys.modules[module], name, original)
            unwrapped.pop(id(original), None)
        self._originals.clear()


def _wrap(original: Any, place: Place, seeded: Callable[[], None]) -> Any:
    @functools.wraps(original)
    def seed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        seeded()
        return result

    seed.__module__, seed.__qualname__ = place  # where pickle will look for it
    unwrapped[id(original)] = seeded
    travels_as.update({id(seed): (seed, place), id(original): (original, place)})
    return seed

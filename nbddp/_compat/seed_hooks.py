"""Notices when a global random stream is seeded, which its state alone cannot tell from having drawn numbers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_SEEDERS = {
    "random:python": (("random", "seed"),),
    "random:numpy": (("numpy.random", "seed"),),
    "random:torch": (("torch", "manual_seed"), ("torch.random", "manual_seed"), ("torch", "seed")),
}


#: By id: the seeding functions that have been wrapped, and their wrappers, each with the name that it travels by.
travels_as: dict[int, tuple[Any, tuple[str, str]]] = {}


#: By id: while a watch is on, what to call for code that holds a seeding function from before it was wrapped.
unwrapped: dict[int, Callable[[], None]] = {}


class SeedWatch:
    def __init__(self, seeded: Callable[[str], None]) -> None:
        self._seeded = seeded
        self._originals: dict[tuple[str, str], Any] = {}

    def watch(self, stream: str) -> None:
        for place in _SEEDERS.get(stream, ()):
            if place not in self._originals and (module := sys.modules.get(place[0])):
                self._originals[place] = getattr(module, place[1])
                setattr(module, place[1], self._wrap(stream, place, self._originals[place]))

    def stop(self) -> None:
        for (module, name), original in self._originals.items():
            setattr(sys.modules[module], name, original)
            unwrapped.pop(id(original), None)
        self._originals.clear()

    def _wrap(self, stream: str, place: tuple[str, str], original: Any) -> Any:
        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._seeded(stream)
            return result

        seed.__module__, seed.__qualname__ = place
        unwrapped[id(original)] = functools.partial(self._seeded, stream)
        travels_as.update({id(seed): (seed, place), id(original): (original, place)})
        return seed

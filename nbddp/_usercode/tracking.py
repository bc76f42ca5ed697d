"""Which of the loaded modules are the user's own, and when their files changed. Runs in the kernel and on ranks.

It only looks: nothing is imported, and no module's code is run.
"""

from __future__ import annotations

import itertools
import os
import sys

from nbddp._objects.origins import is_library


def modified(name: str) -> int:
    """When a loaded module's file was last changed, in nanoseconds. 0 if it has none."""
    try:
        return os.stat(sys.modules[name].__file__ or "").st_mtime_ns
    except (KeyError, AttributeError, OSError):
        return 0


class OwnModules:
    """Finds the user's own modules as they are imported, without going through thousands of others at each call."""

    def __init__(self, from_now: bool = False) -> None:
        self._count, self._latest = (len(sys.modules), next(reversed(sys.modules))) if from_now else (0, "")

    def new(self) -> list[str]:
        """May repeat itself: once a module has been removed or reloaded, it gives them all again."""
        count = len(sys.modules)
        *names, before = itertools.islice(reversed(sys.modules), max(count - self._count, 0) + 1)
        if before != self._latest or count < self._count:
            names = list(reversed(sys.modules))
        self._count, self._latest = count, names[0] if names else before
        return [name for name in reversed(names) if name != "__main__" and not is_library(name)]

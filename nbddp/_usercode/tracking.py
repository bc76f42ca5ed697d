"""Which of the loaded modules are the user's own, and when their files changed. Runs in the kernel and on ranks.

It only looks: nothing is imported, and no module's code is run.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, ClassVar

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
        # Modules are added at the end. If the one before the new ones is not the last one seen, some have moved.
        *names, before = itertools.islice(reversed(sys.modules), max(count - self._count, 0) + 1)
        if before != self._latest or count < self._count:
            names = list(reversed(sys.modules))
        self._count, self._latest = count, names[0] if names else before
        return [name for name in reversed(names) if name != "__main__" and not is_library(name)]


class LoadedModules:
    """The user's modules in this process, as of the last `refresh`."""

    def __init__(self, from_now: bool = False) -> None:
        self._own = OwnModules(from_now)
        #: Each module's spec, which a reload replaces. None for one that was made by hand.
        self._specs: dict[str, object] = {}
        #: Its file's time when it was loaded.
        self._times: dict[str, int] = {}
        #: How often each has been reloaded, if at all.
        self.reloads: dict[str, int] = {}

    def refresh(self) -> None:
        for name in self._own.new():
            self._specs.setdefault(name, None)
        for name, before in self._specs.items():
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec is not None and spec is not before:
                self._specs[name], self._times[name] = spec, modified(name)
                if before is not None:
                    self.reloads[name] = self.reloads.get(name, 0) + 1

    def edited(self, among: Iterable[str]) -> list[str]:
        """The modules whose files have changed since the notebook loaded them. Each change is told once."""
        found = [name for name in among if self._times.get(name) and self._times[name] != modified(name)]
        self._times.update((name, modified(name)) for name in found)
        return found

    def packages(self) -> set[str]:
        """The top-level names of those that an import has loaded."""
        return {name.partition(".")[0] for name in self._times}

    def locations(self) -> dict[str, str]:
        """For the top-level names that `sys.path` no longer leads to: the folder that each was imported from."""
        found = {}
        for name in self._times:
            if isinstance(file := getattr(sys.modules.get(name), "__file__", None), str):
                depth = name.count(".") + (os.path.basename(file) == "__init__.py")
                if depth < len(folders := Path(file).parents):
                    found[name.partition(".")[0]] = str(folders[depth])
        on_path = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)} if found else ()
        return {name: folder for name, folder in found.items() if folder not in on_path}


class Located:
    """Finds the modules that the other side imported from outside `sys.path`, as `torch.hub.load` and `%run` do."""

    folders: ClassVar[dict[str, str]] = {}

    @classmethod
    def add(cls, folders: Mapping[str, str]) -> None:
        cls.folders.update(folders)
        if folders and cls not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), cls)

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        return PathFinder.find_spec(name, [cls.folders[name]]) if name in cls.folders else None

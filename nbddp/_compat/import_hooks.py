"""Runs a function when a library is imported, so that a rank can adapt to libraries without importing them."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbddp._objects.origins import OwnModules

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(adapt)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        adapters = _waiting.pop(name, None)
        if adapters is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = adapters  # somebody may be only looking, not importing
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                for adapt in _waiting.pop(module.__name__, ()):
                    adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


class Reloader:
    """Reloads the user's own modules when the notebook has, or when they change under `%autoreload`."""

    def __init__(self) -> None:
        self._own = OwnModules(from_now=True)
        self._times: dict[str, float] = {}
        self._old_objects: dict[Any, Any] = {}

    def note_new_modules(self) -> None:
        for name in self._own.new():
            self._times.setdefault(name, _modified(name))

    def reload(self, names: Sequence[str], automatic: bool) -> None:
        for name, then in self._times.items():
            if name in sys.modules and (name in names or automatic) and (now := _modified(name)) != then:
                self._times[name] = now
                if automatic:
                    from IPython.extensions.autoreload import superreload

                    superreload(sys.modules[name], importlib.reload, self._old_objects)
                else:
                    importlib.reload(sys.modules[name])


def _modified(name: str) -> float:
    try:
        return os.stat(sys.modules[name].__file__ or "").st_mtime_ns
    except (OSError, AttributeError):
        return 0

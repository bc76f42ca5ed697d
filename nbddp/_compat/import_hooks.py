"""Runs a function when a library is imported, so that a rank can adapt to libraries without importing them.

Each function runs once, just after the module's own code and before its importer goes on.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def is_fully_imported(name: str) -> bool:
    """A module is in `sys.modules` from the moment that its code begins to run."""
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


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

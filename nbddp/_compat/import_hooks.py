"""Runs a function when a library is imported, so that a rank can adapt to libraries without importing them.

Each function runs once, just after the module's own code and before its importer goes on. `ImportWatch` tells of every
import instead, for the kernel.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import sys
import threading
import traceback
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


class ImportWatch:
    """Tells when the import of a library begins and ends, leaving aside the imports that it makes in turn.

    It adds no frame to the stack, so tracebacks and the places that warnings name are as they were. Instead it learns
    of both moments from the flag that Python keeps on a module's spec.
    """

    def __init__(
        self, wanted: Callable[[str], bool], loading: Callable[[str, str, int], None], ended: Callable[[str, str], None]
    ) -> None:
        """Both are given the module and its importer's file. `loading` is called before each module, with a count."""
        self._wanted, self._loading, self._ended = wanted, loading, ended
        self._thread = threading.local()

    def start(self) -> None:
        self.stop()
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        state = vars(self._thread)
        if "import" in state:
            outermost, importer = state["import"]
            self._loading(outermost, importer, next(state["count"]))
            return None
        if state.get("finding") or target is not None:
            return None
        state["finding"] = True
        try:
            specs = (finder.find_spec(name, path) for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            state["finding"] = False
        if type(spec) is ModuleSpec and spec.has_location and self._wanted(str(spec.origin)):
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
            importer = next((file for file in files if "importlib" not in file), "")
            spec.__class__ = _WatchedSpec
            vars(spec)["on_flag"] = functools.partial(self._flag_set, name, importer)
        return spec

    def _flag_set(self, name: str, importer: str, running: bool) -> None:
        state = vars(self._thread)
        if running:
            self._loading(name, importer, 0)
            state["import"], state["count"] = (name, importer), itertools.count(1)
        elif state.pop("import", None):
            self._ended(name, importer)


class _WatchedSpec(ModuleSpec):
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing":
            on_flag = vars(self)["on_flag"] if value else vars(self).pop("on_flag")
            if not value:
                self.__class__ = ModuleSpec  # type: ignore[assignment]
            on_flag(value)

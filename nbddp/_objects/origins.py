"""Where code comes from: a library, the user's own module, or the notebook; and whether a name leads to an object.

Runs in any process. It looks only at modules that are imported, and imports none.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9
_NBDDP = os.path.dirname(os.path.dirname(__file__))
_patches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [*(paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")), *site.getsitepackages()]
    return tuple({os.path.join(form(folder), "") for folder in (*folders, _NBDDP) for form in (str, os.path.realpath)})


_LIBRARY_FOLDERS = _library_folders()  # now, since that imports a module, and an import hook asks for them


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    if path.startswith(("<frozen ", "<string>", "<decorator-gen", "<eval_with_key", "<__array_function__")):
        return True
    if path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path:
        return True
    folders = (os.path.join(entry, "") for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    return any(path.startswith(f) and path[len(f) :].partition(os.sep)[0] in _installed_in(f) for f in folders)


def is_nbddp_file(path: str) -> bool:
    return path.startswith(os.path.join(_NBDDP, ""))


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """What `pip install --target` has put in a folder, which may hold the user's own modules too."""
    found: set[str] = set()
    with contextlib.suppress(OSError, UnicodeError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            found.update(re.findall(r"(?m)^[^/,\n]+", record.read_text(encoding="utf-8")))
    return frozenset(found)


def is_library(module_name: str) -> bool:
    if module_name == "__main__":
        return False
    path = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return not isinstance(path, str) or is_library_file(path)


def is_nameless(obj: Any) -> bool:
    """Whether no copy would do, yet it does not say where it is found: a bare `object()`, or a hidden type in C."""
    if issubclass(type(obj), type):
        return not obj.__flags__ & HEAP_TYPE and not is_importable(obj)
    return type(obj) is object


class _Nameless:
    """Finds nameless objects among the globals of libraries, whose code compares them by identity."""

    def __init__(self) -> None:
        self._homes: dict[int, tuple[str, str]] = {}
        self._searched: set[str] = set()
        self._count = 0

    def home_of(self, obj: object) -> tuple[str, str] | None:
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            # A module takes its place there when its import ends, so the one that made a sentinel comes first.
            for name, module in list(sys.modules.items()):
                if name not in self._searched and issubclass(type(module), types.ModuleType):
                    self._searched.add(name)
                    self._search(name, object.__getattribute__(module, "__dict__"))
        home = self._homes.get(id(obj))
        return home if home and getattr(sys.modules.get(home[0]), home[1], None) is obj else None

    def _search(self, module: str, variables: dict[str, Any]) -> None:
        path = variables.get("__file__")
        if isinstance(path, str) and variables.get("__name__") != "__main__" and is_library_file(path):
            for name, value in list(variables.items()):
                if is_nameless(value):
                    self._homes.setdefault(id(value), (module, name))


home_of_nameless = _Nameless().home_of


def goes_by_value(module_name: str) -> bool:
    """Whether it, or a package above it, has been given to cloudpickle's `register_pickle_by_value`."""
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module_name}.".startswith(f"{name}.") for name in registered)


def module_by_value(name: str) -> types.ModuleType:
    """This side's counterpart of such a module, which gets its contents as they arrive. Its file is never needed."""
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).setdefault("__builtins__", __builtins__)
    cloudpickle.register_pickle_by_value(module)
    return module


def imported_as(module: Any) -> str | None:
    if goes_by_value(str(module.__name__)):
        return None
    if sys.modules.get(name := str(module.__name__)) is module:
        return name
    return next((key for key, value in list(sys.modules.items()) if value is module), None)


def name_of(obj: Any) -> str:
    return str(getattr(obj, "__qualname__", None) or obj.__name__)


def stock_names(cls: type) -> Iterator[str]:
    """A class and its bases, each as "package.Class": names that need no import, and outlast a library's moves."""
    return (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)


def note_patch(obj: Any, place: str) -> None:
    """`obj` has been put at "module:path". If it goes by that very name, as after `functools.wraps`, that misleads."""
    named = issubclass(type(obj), type | types.FunctionType)
    if named and place == f"{obj.__module__}:{obj.__qualname__}":
        _patches[id(obj)] = obj


def is_importable(obj: Any, qualname: str | None = None, module: object = None) -> bool:
    """Whether another process would find this very function or class by importing its module."""
    module = module or getattr(obj, "__module__", None)
    found: Any = sys.modules.get(module) if isinstance(module, str) and module != "__main__" else None
    if found is None or id(obj) in _patches or goes_by_value(str(module)):
        return False
    for part in (qualname or name_of(obj)).split("."):
        found = getattr(found, part, None)
    return found is obj

"""Private parts of the objects of Python, NumPy and pandas that copying them needs. Runs in every process.

Nothing here imports a library that the process has not.
"""

from __future__ import annotations

import abc
import ctypes
import functools
import gc
import linecache
import sys
import types
from typing import Any

from nbddp._compat.features import Feature

#: The attribute in which an abstract class keeps what is registered with it. It is made with the class.
ABC_STATE = "_abc_impl"
#: The home of timestamps, periods and the like, which are immutable.
PANDAS_TIME_TYPES = "pandas._libs.tslibs"

_VIRTUAL_SUBCLASSES = Feature(
    "Reading an abstract class's registry",
    "abc",
    "what a notebook's abstract class has had `register`ed is not its subclass on the other side",
    needs=["abc:_get_dump"],
)
_ENUMS = Feature(
    "Copying a notebook's enums", "enum", "they must be defined in a module", needs=["enum:Enum._member_type_"]
)
_METHODS = ("method", "builtin_function_or_method")


def _generator(module: str, name: str, functions: str) -> tuple[str, str, str, Feature]:
    loss = "a variable bound to one of its functions draws from a copy of the stream"
    row = Feature(f"Recognising the global generator of {module}", module.partition(".")[0], loss, [f"{module}:{name}"])
    return module, name, functions, row


#: Each global random generator: its module and name, and the module that has its methods as functions.
_GENERATORS = (
    _generator("random", "_inst", "random"),
    _generator("numpy.random.mtrand", "_rand", "numpy.random"),
    _generator("torch", "default_generator", "torch._C"),
)


def virtual_subclasses(cls: type) -> list[type]:
    """The classes that `cls.register` has been given."""
    if ABC_STATE not in vars(cls) or not _VIRTUAL_SUBCLASSES.holds:
        return []
    references = vars(abc)["_get_dump"](cls)[0]
    return [subclass for reference in references if (subclass := reference()) is not None]


def mixed_in_type(enum_class: Any) -> Any:
    """`int` for an IntEnum; `object` for a plain Enum."""
    _ENUMS.require()
    return enum_class._member_type_


def home_of_generator(obj: Any) -> tuple[str, str] | None:
    """The module and name by which to find a global generator, or one of its functions, such as `random.shuffle`."""
    owner = obj.__self__ if type(obj).__name__ in _METHODS else obj
    for module, name, functions, feature in _GENERATORS:
        if module in sys.modules and feature.holds and owner is getattr(sys.modules[module], name):
            if owner is obj:
                return module, name
            return (functions, obj.__name__) if hasattr(sys.modules[functions], obj.__name__) else None
    return None


def may_be_singleton(cls: type) -> bool:
    """Whether its instances may be compared by identity, as `dataclasses.MISSING`, `os.environ` and `pandas.NA` are."""
    return cls.__module__ in ("dataclasses", "os", "pandas._libs.missing") or cls.__name__.endswith(("Type", "_TYPE"))


def cells_of_ipython_7() -> list[str]:
    """The file names of the cells so far. Later releases keep them in `linecache.cache` alone."""
    return list(getattr(linecache, "_ipython_cache", ()))


def write_count(table: dict[Any, Any]) -> Any:
    """Something whose `value` changes whenever the dict does; None from Python 3.14. Keep the dict alive meanwhile."""
    return ctypes.c_uint64.from_address(id(table) + _VERSION_AT) if _dicts_have_versions() else None


@functools.cache
def _dicts_have_versions() -> bool:
    def changes(table: dict[str, Any], owner: Any) -> bool:
        version = ctypes.c_uint64.from_address(id(table) + _VERSION_AT)
        before, owner.n = version.value, 1
        return version.value != before

    cls, module = type("Probe", (), {"n": 0}), types.ModuleType("probe")
    vars(module)["n"] = 0
    return changes(gc.get_referents(vars(cls))[0], cls) and changes(vars(module), module)


_VERSION_AT = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)

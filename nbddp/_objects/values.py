"""Values: objects with no identity worth keeping, which are pickled inside whatever holds them.

Runs wherever objects are scanned or patched. What every process has its own of is never copied: it goes by name, or
is refused.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
import importlib
import io
import logging
import marshal
import pathlib
import pkgutil
import re
import sys
import types
import typing
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from nbddp._compat import object_internals, seed_hooks
from nbddp._compat.pytorch import modules
from nbddp._objects.buffers import devices
from nbddp._objects.kinds import instances, type_hints
from nbddp._objects.kinds.base import in_order
from nbddp._objects.origins import home_of_nameless, imported_as, is_nameless

Reducer = Callable[[Any], Any]

#: Each is given a class, and returns a reducer if its instances stay in their process and travel as a handle.
HANDLES: list[Callable[[type], Reducer | None]] = []

_IMMUTABLE = (
    *(int, float, complex, str, bytes, tuple, frozenset, range, slice, type(...), type(NotImplemented)),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal, fractions.Fraction),
    *(pathlib.PurePath, re.Pattern, uuid.UUID, logging.Logger, types.GenericAlias, types.UnionType),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType),
)
#: The first three get records. An open file would arrive as a copy of its text, so it is refused.
_NOT_VALUES = (types.CellType, weakref.WeakSet, typing.TypeVar, io.TextIOWrapper)
_BY_CLOUDPICKLE = {
    cls: reducer for cls, reducer in cloudpickle.Pickler.dispatch_table.maps[0].items() if cls not in _NOT_VALUES
}
_OF_THE_PROCESS = ("ipykernel", "ipywidgets", "comm", "IPython.core.interactiveshell", "torch.distributed.device_mesh")
_BUILTIN_TYPES = {value: name for name, value in vars(types).items() if isinstance(value, type)}


def reducer_for(cls: Any) -> Reducer | None:
    """How to pickle the instances of a class, if they are values."""
    module = str(cls.__module__)
    if issubclass(cls, type | enum.Enum) or type_hints.is_named(cls):
        return None
    if issubclass(cls, types.ModuleType):
        return _reduce_module
    if handle := _handle_for(cls):
        return handle
    if cls in _OURS or cls in _BY_CLOUDPICKLE:
        return _OURS.get(cls) or _BY_CLOUDPICKLE[cls]
    if module == "torch" and cls.__name__ == "device":
        return devices.reduce_device
    if module == "torch" and cls.__name__ in ("dtype", "layout", "memory_format", "qscheme"):
        return lambda value: (_attribute, ("torch", str(value).removeprefix("torch.")))
    if module.startswith(("torch", "nbddp")) and cls.__name__ in ("ProcessGroup", "AbsentGroup"):
        from nbddp._objects.kinds.pytorch import group_names

        return group_names.reduce
    if module.startswith("torch") and cls.__name__ in ("OpOverload", "OpOverloadPacket", "TorchBindOpOverload"):
        return lambda op: (pkgutil.resolve_name, (f"torch:ops.{op}",))
    if module.startswith("numpy") and (numpy := sys.modules["numpy"]):
        from nbddp._objects.kinds.arrays import reduce_dtype

        if issubclass(cls, numpy.dtype):
            return reduce_dtype
        if issubclass(cls, numpy.generic | numpy.ufunc):
            return instances.reduce
    if module in type_hints.HOMES or cls.__name__.startswith("pybind11_detail_function_record"):
        return instances.reduce  # a function record arrives as its module, which must not get its key
    if module.startswith(object_internals.PANDAS_TIME_TYPES):
        return instances.reduce
    # A subclass with attributes can change, unless it is the standard library's.
    may_change = cls.__dictoffset__ and module.partition(".")[0] not in sys.stdlib_module_names
    return instances.reduce if issubclass(cls, _IMMUTABLE) and not may_change else None


def _handle_for(cls: type) -> Reducer | None:
    return next(filter(None, (find(cls) for find in HANDLES)), None)


def check_can_travel(obj: Any, in_notebook: bool) -> None:
    """Refuse an object that must stay in its process although pickle would take it, or part of it."""
    cls = type(obj)
    module = str(cls.__module__)
    if module.startswith(_OF_THE_PROCESS) and any(f"{module}.".startswith(f"{name}.") for name in _OF_THE_PROCESS):
        raise TypeError(f"a {cls.__name__} belongs to the process that made it")
    if not in_notebook and cls is getattr(sys.modules.get("torch"), "Generator", None) and obj.device.type != "cpu":
        raise TypeError("a CUDA generator would start CUDA in the kernel")


def global_reference(obj: Any) -> tuple[Any, ...] | None:
    """For the objects that every process has its own of: standard streams, and the sentinels of libraries."""
    for name in ("stdout", "stderr", "stdin", "__stdout__", "__stderr__"):
        if obj is getattr(sys, name):
            return _attribute, ("sys", name)
    if id(obj) in seed_hooks.travels_as:
        return _attribute, seed_hooks.travels_as[id(obj)][1]
    if home := object_internals.home_of_generator(obj):
        return _attribute, home  # `from random import shuffle` draws from the global stream
    cls = type(obj)
    if cls is type and obj in _BUILTIN_TYPES and obj.__module__ == "builtins":
        return _attribute, ("types", _BUILTIN_TYPES[obj])
    if is_nameless(obj) and (home := home_of_nameless(obj)):
        return _sentinel if cls is object else _attribute, home
    if object_internals.may_be_singleton(cls):
        for name, value in vars(sys.modules.get(cls.__module__, sys)).items():
            if value is obj and cls.__module__ != "__main__":
                return _attribute, (cls.__module__, name)
    return None


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _sentinel(module: str, name: str) -> object:
    variables = vars(importlib.import_module(module))
    if type(variables.get(name)) is not object:  # the other side put it there after importing
        variables[name] = object()
    return variables[name]


def _reduce_module(module: Any) -> tuple[Any, ...]:
    if (name := imported_as(module)) is None:
        raise TypeError(f"the module {module.__name__} was not imported by name")
    return importlib.import_module, (name,)


def _reduce_method(method: Any) -> tuple[Any, ...]:
    owner, function = method.__self__, method.__func__
    name = getattr(function, "__name__", "")
    if _handle_for(type(owner)):
        return getattr, (owner, name)
    own = getattr(owner, "__dict__", {})
    # By name, a wrapper's method becomes the plain module's in the notebook.
    if name not in own and getattr(type(owner), name, None) is function and modules.looks_like_a_module(owner):
        return _method_by_name, (owner, name)
    return types.MethodType, (function, owner)


def _method_by_name(owner: Any, name: str) -> Any:
    return types.MethodType(getattr(type(owner), name), owner)


def _weak(target: Any) -> Any:
    return weakref.ref(target if target is not None else set())


_OURS: dict[type, Reducer] = {
    types.MethodType: _reduce_method,
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code, 2),)),
    weakref.ref: lambda reference: (_weak, (reference(),)),
    typing.ForwardRef: type_hints.reduce_reference,
    frozenset: lambda members: (frozenset, (in_order(members),)),
}

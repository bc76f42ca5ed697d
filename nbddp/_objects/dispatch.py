"""The registry of kinds: which handler an object or a record goes to. Runs wherever objects are scanned or patched.

It imports neither torch nor NumPy unless the process has, or a record needs it. A new kind is a handler in `kinds`
and a row of `_KINDS`. A framework's kinds are given to `register`, and go before the rows.
"""

from __future__ import annotations

import enum
import functools
import importlib
import pkgutil
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbddp._compat.pytorch import compiled
from nbddp._objects import extensions
from nbddp._objects.kinds import base, bulk, code, instances, type_hints
from nbddp._objects.kinds.base import Handler
from nbddp._objects.origins import HEAP_TYPE, is_importable, stock_names
from nbddp._protocol.records import Kind


class _Row(NamedTuple):
    #: As "module:NAME", in `kinds`. It is imported when it is first needed.
    handler: str
    #: The kinds of record that it makes objects from. One that describes objects as OBJECT records names none.
    kinds: tuple[Kind, ...] = ()
    #: The classes whose instances it describes, each as "module:Class".
    classes: tuple[str, ...] = ()


#: A class goes to the first row that takes it.
_KINDS = (
    _Row("base:LIST", (Kind.LIST,)),
    _Row("base:DICT", (Kind.DICT,)),
    _Row("base:SET", (Kind.SET,)),
    _Row("bulk:BULK", (Kind.BULK,)),
    _Row("instances:OBJECT", (Kind.OBJECT,)),
    _Row("code:FUNCTION", (Kind.FUNCTION,)),
    _Row("code:CLASS", (Kind.CLASS,), ("builtins:type",)),
    _Row("code:CELL", (Kind.CELL,), ("types:CellType",)),
    _Row("arrays:ARRAY", (Kind.ARRAY, Kind.VIEW), ("numpy:ndarray",)),
    _Row("arrays:ARCHIVE", classes=("numpy.lib.npyio:NpzFile",)),
    _Row("caches:CONTENTS", classes=("nbddp._objects.kinds.caches:Contents",)),
    _Row("pytorch.torchscript:PROGRAM", classes=("torch.jit:ScriptModule", "torch.jit:ScriptFunction")),
    _Row("pytorch.custom_ops:OP", classes=("torch.library:CustomOpDef",)),
    _Row("dtensors:SHARD", (Kind.SHARD,)),
    _Row("tensors:TENSOR", (Kind.TENSOR,), ("torch:Tensor",)),
    _Row("tensors:STORAGE", (Kind.STORAGE,), ("torch:UntypedStorage",)),
    _Row("tensors:TYPED_STORAGE", classes=("torch:TypedStorage",)),
    _Row("wrapped_models:WRAPPER", (Kind.WRAPPER,), ("torch.nn.parallel:DistributedDataParallel",)),
    _Row("wrapped_models:WRAPPER", classes=(compiled.MODULE_CLASS,)),
    _Row("models:MODULE", classes=("torch.nn:Module",)),
    _Row("models:OPTIMIZER", classes=("torch.optim:Optimizer",)),
    _Row("models:SCHEDULER", classes=("torch.optim.lr_scheduler:LRScheduler",)),
    _Row("models:SAMPLER", classes=("torch.utils.data:DistributedSampler",)),
    _Row("models:DATA", classes=("torch.utils.data:Dataset",)),
)
_BY_KIND = {kind: row for row in _KINDS for kind in row.kinds}
_BY_CLASS = [(target.split(":"), row) for row in _KINDS for target in row.classes]
_registered: dict[str, Handler] = {}


def register(handlers: Mapping[str, Handler]) -> None:
    """Give the instances of each class, named as `stock_names` does, and of its subclasses to a handler."""
    _registered.update(handlers)


@functools.cache
def load_extensions() -> None:
    for module in extensions:
        importlib.import_module(module)


@functools.cache
def _handler(name: str) -> Handler:
    handler: Handler = pkgutil.resolve_name(f"nbddp._objects.kinds.{name}")
    return handler


def for_kind(kind: Kind) -> Handler:
    return _handler(_BY_KIND[kind].handler)


def for_object(obj: Any, by_class: dict[type, Handler]) -> Handler:
    """`by_class` is the caller's cache. It is short-lived, so that it keeps no notebook class alive."""
    cls = type(obj)
    if cls in base.CONTAINERS:
        return bulk.BULK if len(obj) >= bulk.FROM_LENGTH else base.CONTAINERS[cls]
    if cls is types.FunctionType:
        return for_kind(Kind.WRAPPER) if compiled.compiled_from(obj) else code.FUNCTION
    if cls not in by_class:
        by_class[cls] = for_class(cls)
    return by_class[cls]


def for_class(cls: type) -> Handler:
    if "torch" in sys.modules:
        load_extensions()
        for name in stock_names(cls):
            if name in _registered:
                return _registered[name]
    for (module, name), row in _BY_CLASS:
        stock = getattr(sys.modules.get(module), name, None)  # until its module is imported, it has no instances
        if stock is not None and issubclass(cls, stock) and _handler(row.handler).takes(cls):
            return _handler(row.handler)
    return instances.OBJECT


def goes_by_name(obj: Any) -> bool:
    """Whether the other side finds it by importing, so that it needs no record."""
    if isinstance(obj, type):
        return is_importable(obj) or not obj.__flags__ & HEAP_TYPE  # a type written in C cannot be copied anyway
    if isinstance(obj, enum.Enum):
        return is_importable(type(obj))
    if type(obj) is types.FunctionType or "cython_function" in type(obj).__name__:
        return is_importable(obj)
    if type_hints.goes_by_name(obj):
        return True
    # Cached functions, ufuncs and the like: callable objects that stand under their own name in a module.
    own = base.own_dict(obj) if callable(obj) else None
    qualname = own.get("__qualname__") if type(own) is dict else None
    return isinstance(qualname, str) and is_importable(obj, qualname)

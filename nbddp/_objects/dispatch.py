"""Chooses the handler for an object or a record. It imports neither torch nor NumPy unless the process has."""

from __future__ import annotations

import enum
import importlib
import sys
import types
from typing import Any

from nbddp._objects.kinds import base, bulk, code, instances, type_hints
from nbddp._objects.kinds.base import Handler
from nbddp._objects.origins import HEAP_TYPE, is_importable
from nbddp._protocol.records import Kind

_HOMES = {
    Kind.ARRAY: ("arrays", "ARRAY"),
    Kind.VIEW: ("arrays", "ARRAY"),
    Kind.STORAGE: ("tensors", "STORAGE"),
    Kind.TENSOR: ("tensors", "TENSOR"),
    Kind.SHARD: ("dtensors", "SHARD"),
    Kind.WRAPPER: ("wrapped_models", "WRAPPER"),
}
_BY_KIND: dict[Kind, Handler] = {
    Kind.LIST: base.LIST,
    Kind.DICT: base.DICT,
    Kind.SET: base.SET,
    Kind.BULK: bulk.BULK,
    Kind.OBJECT: instances.OBJECT,
    Kind.FUNCTION: code.FUNCTION,
    Kind.CELL: code.CELL,
    Kind.CLASS: code.CLASS,
}
_CONTAINERS: dict[type, Handler] = {list: base.LIST, dict: base.DICT, set: base.SET}


def for_kind(kind: Kind) -> Handler:
    if kind not in _BY_KIND:
        module, name = _HOMES[kind]
        _BY_KIND[kind] = getattr(importlib.import_module(f"nbddp._objects.kinds.{module}"), name)
    return _BY_KIND[kind]


def for_object(obj: Any, by_class: dict[type, Handler]) -> Handler:
    """`by_class` is the caller's cache. It is short-lived, so that it keeps no notebook class alive."""
    cls = type(obj)
    if cls in _CONTAINERS:
        return bulk.BULK if len(obj) >= bulk.FROM_LENGTH else _CONTAINERS[cls]
    if cls is types.FunctionType:
        return for_kind(Kind.WRAPPER) if _is_compiled_function(obj) else code.FUNCTION
    if cls not in by_class:
        by_class[cls] = for_class(cls)
    return by_class[cls]


def for_class(cls: type) -> Handler:
    if issubclass(cls, type):
        return code.CLASS
    if cls is types.CellType:
        return code.CELL
    if (numpy := sys.modules.get("numpy")) and cls in (numpy.ndarray, numpy.memmap):
        return for_kind(Kind.ARRAY)
    torch = sys.modules.get("torch")
    if torch is None:
        return instances.OBJECT
    from nbddp._integrations import trainers
    from nbddp._objects.kinds import models, tensors

    if of_framework := trainers.handler_for(cls):
        return of_framework
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    for bases, handler in (
        (torch.Tensor, for_kind(Kind.TENSOR)),
        (torch.UntypedStorage, for_kind(Kind.STORAGE)),
        (torch.TypedStorage, tensors.TYPED_STORAGE),
        (torch.nn.parallel.DistributedDataParallel, for_kind(Kind.WRAPPER)),
        (dynamo.OptimizedModule if dynamo else (), for_kind(Kind.WRAPPER)),
        (torch.nn.Module, models.MODULE),
        (torch.optim.Optimizer, models.OPTIMIZER),
        (torch.optim.lr_scheduler.LRScheduler, models.SCHEDULER),
        (torch.utils.data.DistributedSampler, models.SAMPLER),
        (torch.utils.data.Dataset, models.DATA),
    ):
        if issubclass(cls, bases):
            return handler
    return instances.OBJECT


def _is_compiled_function(function: Any) -> bool:
    if "_torchdynamo_orig_callable" not in vars(function):
        return False
    from nbddp._compat.pytorch.compiled import compiled_from

    return compiled_from(function) is not None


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

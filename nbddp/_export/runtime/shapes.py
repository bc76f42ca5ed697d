"""How to read and set an object's shallow state in place, in an exported script's processes.

An object with no shape here can only be copied whole.
"""

from __future__ import annotations

import inspect
import io
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.pytorch.compiled import compiled_from
from nbddp._objects.kinds.dtensors import is_shard

Items = list[tuple[Any, Any]]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
#: Their objects hold descriptors, ids of processes and threads, or buffers that may have been freed.
_OF_ONE_PROCESS = (
    *("asyncio.", "concurrent.", "logging.", "multiprocessing.", "queue.", "subprocess.", "tempfile.", "threading."),
    *("torch.distributed.", "torch.utils.tensorboard.", "accelerate.state.", "matplotlib.", "tqdm.", "wandb."),
)


class _Plain:
    pass


class Slot:
    """A variable, as an object that holds one value or none."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name


@dataclass(frozen=True)
class Shape:
    get: Callable[[Any], Items]
    put: Callable[[Any, Items], object]
    #: A function and its arguments, which make an empty object of the same kind.
    blank: Callable[[Any], tuple[Any, ...]] = lambda obj: (_new, type(obj))
    #: One object can take another's state only if this is equal.
    layout: Callable[[Any], Hashable] = lambda obj: None
    #: Whether the values in its state are objects of their own, rather than raw data.
    has_children: bool = True


def is_atom(obj: Any) -> bool:
    return type(obj) in _ATOMS


def wrapped(obj: Any) -> Any:
    """What a DDP or compiled wrapper wraps, else None."""
    if issubclass(type(obj), DistributedDataParallel):
        return obj.module
    return compiled[0] if callable(obj) and (compiled := compiled_from(obj)) else None


def is_of_notebook(obj: Any) -> bool:
    return issubclass(type(obj), type | types.FunctionType) and obj.__module__ == "__main__"


def shape_of(obj: Any) -> Shape | None:
    cls = type(obj)
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls in (torch.Tensor, torch.nn.Parameter):
        dense = obj.layout is torch.strided and not (obj.is_quantized or obj.is_meta or obj.is_nested)
        return _TENSOR if dense and not (obj.numel() > 1 and 0 in obj.stride()) else None
    if cls is np.ndarray:
        return _ARRAY if obj.flags.writeable and not obj.dtype.hasobject else None
    if issubclass(cls, type):
        return _CLASS if is_of_notebook(obj) and cls.__module__ in ("builtins", "abc") else None
    return _INSTANCE if _is_only_its_dict(cls) and not stays_put(obj) else None


def children(obj: Any, shape: Shape | None) -> Items:
    if (inner := None if shape else wrapped(obj)) is not None:
        return [("module", inner)]
    if issubclass(type(obj), tuple):
        return list(enumerate(obj))
    if shape is _TENSOR:
        return [("grad", _grad(obj))]
    return shape.get(obj) if shape and shape.has_children else []


def stays_put(obj: Any) -> bool:
    """Whether it belongs to its rank, or is a file in disguise, so that each rank keeps its own."""
    if wrapped(obj) is not None or is_shard(obj) or type(obj) in (np.memmap, io.TextIOWrapper):
        return True
    return f"{type(obj).__module__}.".startswith(_OF_ONE_PROCESS) and not issubclass(type(obj), torch.nn.Module)


def _is_only_its_dict(cls: type) -> bool:
    if cls.__basicsize__ > _Plain.__basicsize__ or not cls.__dictoffset__ or cls.__itemsize__:
        return False
    if issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
        return True
    special = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    usual = all(getattr(cls, name, None) is getattr(object, name, None) for name in special)
    return usual and cls.__hash__ in (None, object.__hash__)


def _new(cls: Any) -> Any:
    return cls() if cls in _BY_TYPE else object.__new__(cls)


def _refill(container: Any, add: Callable[[Any], object], content: Iterable[Any]) -> None:
    container.clear()
    add(content)


def _put_slot(slot: Slot, items: Items) -> None:
    slot.namespace.pop(slot.name, None)
    slot.namespace.update(items)


def _class_data(cls: type) -> Items:
    items = vars(cls).items()
    return [(k, v) for k, v in items if not k.startswith(("__", "_abc")) and not inspect.isroutine(v) and _is_data(v)]


def _put_class(cls: type, items: Items) -> None:
    for name, value in items:
        setattr(cls, name, value)


def _is_data(value: Any) -> bool:
    return not hasattr(type(value), "__get__")


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _get_tensor(tensor: torch.Tensor) -> Items:
    return [
        ("data", tensor.detach()),
        ("requires_grad", tensor.is_leaf and tensor.requires_grad),
        ("grad", _grad(tensor)),
    ]


def _put_tensor(tensor: torch.Tensor, items: Items) -> None:
    state = dict(items)
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(state["data"])
        if tensor.is_leaf:
            grad = state["grad"]
            tensor.requires_grad_(state["requires_grad"]).grad = None if grad is None else grad.to(tensor)


def _blank_tensor(cls: type, size: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(size, dtype=dtype, device=device)
    return torch.nn.Parameter(tensor, requires_grad=False) if cls is torch.nn.Parameter else tensor


def _array_layout(array: Any) -> Hashable:
    # Two ranks' slices of one dataset have the same shape, and writing one over the other would spoil the dataset.
    base = array.base if type(array.base) is np.ndarray else array
    return array.shape, str(array.dtype), array.strides, array.ctypes.data - base.ctypes.data


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Shape:
    return Shape(
        lambda g: [(0, get(g))], lambda g, items: put(g, items[0][1]), lambda g: (_same, g), has_children=False
    )


def _same(obj: Any) -> Any:
    return obj


_DICT = Shape(lambda d: list(d.items()), lambda d, items: _refill(d, d.update, dict(items)))
_LIST = Shape(lambda s: list(enumerate(s)), lambda s, items: _refill(s, s.extend, [value for _, value in items]))
_INSTANCE = Shape(lambda obj: list(vars(obj).items()), lambda obj, items: _DICT.put(vars(obj), items))
_CLASS = Shape(
    _class_data,
    _put_class,
    lambda cls: (_same, cls),
    lambda cls: cls.__qualname__,
)
_TENSOR = Shape(
    _get_tensor,
    _put_tensor,
    lambda t: (_blank_tensor, type(t), t.shape, t.dtype, t.device),
    lambda t: (tuple(t.shape), str(t.dtype), t.stride(), t.storage_offset(), t.untyped_storage().nbytes()),
)
_ARRAY = Shape(
    lambda a: [("data", a)],
    lambda a, items: np.copyto(a, items[0][1]),
    lambda a: (np.empty, a.shape, a.dtype),
    _array_layout,
    has_children=False,
)
_BY_TYPE: dict[type, Shape] = {
    Slot: Shape(lambda s: [(s.name, s.namespace[s.name])] if s.name in s.namespace else [], _put_slot),
    dict: _DICT,
    OrderedDict: _DICT,
    Counter: _DICT,
    defaultdict: Shape(_DICT.get, _DICT.put, lambda d: (defaultdict, d.default_factory)),
    list: _LIST,
    deque: Shape(_LIST.get, _LIST.put, lambda d: (deque, (), d.maxlen), lambda d: d.maxlen),
    set: Shape(_LIST.get, lambda s, items: _refill(s, s.update, [value for _, value in items])),
    types.SimpleNamespace: _INSTANCE,
    random.Random: _generator(lambda g: g.getstate(), lambda g, state: g.setstate(state)),
    np.random.RandomState: _generator(lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state)),
    np.random.Generator: _generator(lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s)),
    torch.Generator: _generator(lambda g: g.get_state(), lambda g, state: g.set_state(state)),
}

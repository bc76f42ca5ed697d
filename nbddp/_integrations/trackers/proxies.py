"""Stand-ins on the ranks for a tracker's objects, and the calls that they pass on. Runs in every process.

A call is pickled as it is made, so that later changes to its arguments do not reach it. It waits for neither the GPU
nor the notebook, and so has no result. Only the lead's calls are passed on; the others' are dropped.
"""

from __future__ import annotations

import functools
import inspect
import io
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._objects import values
from nbddp._objects.origins import is_library, stock_names
from nbddp._objects.stand_ins import Remote
from nbddp._protocol import messages as m
from nbddp._training import metrics, world

_MOST_NAMES = 1000

#: How each class of a tracker travels from the notebook, by "package.Class".
REDUCERS: dict[str, values.Reducer] = {}
#: By token: the notebook's own objects there, and their proxies on a rank. Calls may be on their way to any of them.
objects: dict[str, Any] = {}
_tokens: dict[int, str] = {}

_leads: bool | None = None
_ready: list[m.TrackerCall] = []
#: What this cell has logged under, and those of the names that the kernel has yet to hear of.
_names: set[str] = set()
_new_names: list[str] = []


class Handle:
    """Its `__reduce__` gives what the notebook's own object is reduced to."""


class Proxy(Handle):
    """It has the attributes that the object had as the cell began, and passes on every call of a method."""

    def __init__(self, token: str) -> None:
        vars(self).update(_nbddp_token=token, _nbddp_handle=b"")

    def _nbddp_update(self, handle: bytes) -> None:
        home, methods, attributes = pickle.loads(handle)
        vars(self).update(attributes, _nbddp_handle=handle, _nbddp_home=home, _nbddp_methods=methods)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`, which can only ask about a class that has been imported."""
        module, name = self._nbddp_home
        return getattr(sys.modules.get(module), name, type(self))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_nbddp_methods", ()):
            raise AttributeError(f"The notebook's {self._nbddp_home[1]} has no attribute {name!r} on the ranks.")
        return types.MethodType(_method(name), self)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        post(f"Setting {name}", setattr, self, name, value)

    def __enter__(self) -> Proxy:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (type(self), self._nbddp_token, self._nbddp_handle)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __repr__(self) -> str:
        return f"<the notebook's {self._nbddp_home[1]}>"

    def _nbddp_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        what = f"{self._nbddp_home[1]}.{name}"
        post(what, call_method, self, name, args, kwargs)
        if self._nbddp_methods[name]:
            return Remote(f"{what} runs in the notebook, so its result is not on the ranks. Call it in a plain cell.")
        return None


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return self._nbddp_call(name, *args, **kwargs)

    method.__name__ = name
    return method


def call_method(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    getattr(owner, name)(*args, **kwargs)


def token_of(obj: Any) -> str:
    if isinstance(obj, Proxy):
        return str(obj._nbddp_token)
    if id(obj) not in _tokens:
        _tokens[id(obj)] = token = uuid.uuid4().hex
        objects[token] = obj
    return _tokens[id(obj)]


def reduced(obj: Any, proxy: type[Proxy], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """In the notebook: what is `obj` again here, and a proxy in any other process."""
    cls: Any = type(obj)
    handle = pickle.dumps(((cls.__module__, cls.__name__), _methods_of(cls), dict(attributes)))
    return _find, (proxy, token_of(obj), handle)


@functools.cache
def _methods_of(cls: type) -> dict[str, bool]:
    """By name, whether it may have a result. IPython looks for names that end in an underscore."""
    found = inspect.getmembers(cls, inspect.isfunction)
    return {name: _has_result(method) for name, method in found if not name.endswith("_")}


def _has_result(method: Callable[..., Any]) -> bool:
    unsaid = None if is_library(method.__module__) else Any
    return method.__annotations__.get("return", unsaid) not in (None, "None")


def _find(proxy: type[Proxy], token: str, handle: bytes) -> Any:
    found = objects.setdefault(token, proxy(token))
    if issubclass(type(found), Proxy) and found._nbddp_handle != handle:
        found._nbddp_update(handle)
    return found


def _reducer_for(cls: type) -> values.Reducer | None:
    if issubclass(cls, Handle):
        return lambda proxy: proxy.__reduce__()
    if _host.current.device is None:  # what a rank opens is its own, and stays there
        return next((REDUCERS[name] for name in stock_names(cls) if name in REDUCERS), None)
    return None


values.HANDLES.append(_reducer_for)


def begin_cell(leads: bool | None) -> None:
    global _leads
    _leads = leads
    _names.clear()


def counts() -> bool:
    """Whether this process's calls are passed on. A rank that works alone speaks for itself."""
    return _leads is not None and (_leads or world.is_alone())


def note_names(names: Iterable[object]) -> None:
    """So that the kernel can tell of what only other ranks than the lead have logged."""
    for name in names if _leads is not None else ():
        if isinstance(name, str) and name not in _names and len(_names) < _MOST_NAMES:
            _names.add(name)
            _new_names.append(name)


def post(what: str, function: Callable[..., object], *args: Any) -> None:
    """Have the kernel call `function(*args)`, if this rank's calls count. `what` names the call in messages."""
    if not counts():
        return
    pickler = _Snapshot(file := io.BytesIO())
    try:
        pickler.dump((function, args))
    except Exception as error:  # a __reduce__ may raise anything
        raise NbddpError(
            f"{what} runs in the notebook, and its arguments cannot be sent there ({type(error).__name__}: {error}). "
            "Call it in a plain cell."
        ) from None
    data, copies = file.getvalue(), pickler.copies
    metrics.after_gpu(lambda: _ready.append(m.TrackerCall(what, data, pickle.dumps(copies))), pickler.device)


def take(cell: int) -> m.Tracked | None:
    """What has become ready since the last time. Call it after `metrics.take`."""
    calls, names = _ready[:], _new_names[:]
    del _ready[: len(calls)], _new_names[: len(names)]  # the main thread may be adding to them
    return m.Tracked(cell, calls, [m.printable(name) for name in names], counts()) if calls or names else None


def loads(call: m.TrackerCall) -> tuple[Callable[..., object], tuple[Any, ...]]:
    unpickler = _Restore(io.BytesIO(call.data))
    unpickler.copies = pickle.loads(call.tensors)
    return unpickler.load()  # type: ignore[no-any-return]


class _Snapshot(pickle.Pickler):
    """Leaves tensors out, as copies on the CPU. Those of a GPU's are queued and not waited for."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.copies: list[Any] = []
        self.device: Any = None
        self._torch = sys.modules["torch"]

    def persistent_id(self, obj: Any) -> Any:
        torch = self._torch
        if not issubclass(type(obj), torch.Tensor):
            return None
        if obj.is_cuda:
            self.device = obj.device
        copy = obj.detach().to("cpu", non_blocking=True, copy=True)
        as_array = copy.dtype in (torch.float32, torch.float64, torch.int64) and copy.layout == torch.strided
        self.copies.append(copy.numpy() if as_array else copy)  # an array is pickled many times faster
        return len(self.copies) - 1, isinstance(obj, torch.nn.Parameter)


class _Restore(pickle.Unpickler):
    copies: list[Any]

    def persistent_load(self, place: Any) -> Any:
        import torch

        index, is_parameter = place
        tensor = torch.as_tensor(self.copies[index])
        return torch.nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor

"""Shows variables to an exported script's plain cells as a notebook would have them, and puts the ranks' forms back.

Wrappers give way to the modules that they wrap, and sharded or GPU tensors to whole twins on the CPU. The originals
are set aside rather than moved, because moving a parameter silently detaches it from DDP's reducer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbddp._errors import NbddpError
from nbddp._export.runtime import shapes
from nbddp._export.runtime.shapes import Slot
from nbddp._objects.kinds import dtensors

#: In a longer container only the two ends are looked at, unless something there needs replacing.
_MOST_SEARCHED = 5_000


class View:
    """`is_away` tells the tensors that a plain cell would not find where they are."""

    def __init__(
        self, namespace: dict[str, Any], is_away: Callable[[torch.Tensor], bool] = lambda t: t.is_cuda
    ) -> None:
        self._namespace, self._is_away = namespace, is_away
        #: The tensors that plain cells themselves put on a GPU.
        self._resident = WeakIdKeyDictionary()
        self._shown: dict[int, tuple[Any, Any]] = {}  # by the original's id: the original, and what stands for it
        self._unwrapped: list[tuple[Any, Any, Any, Any]] = []  # a holder, its key, the wrapper and the module
        self._sharded: list[tuple[torch.nn.Module, type, list[tuple[dict[int, Any], dict[int, Any]]]]] = []

    @property
    def has_residents(self) -> bool:
        return len(self._resident) > 0

    def open(self, names: Iterable[str]) -> None:
        """Every rank must pass the same names, since putting a sharded tensor together is a collective."""
        wrappers = [name for name, value in self._namespace.items() if shapes.wrapped(value) is not None]
        for name in sorted(names):
            self._show(Slot(self._namespace, name))
        for name in wrappers:  # even in a cell that was edited to use one that `uses` does not name
            if (module := shapes.wrapped(wrapper := self._namespace[name])) is not None:
                while shapes.wrapped(module) is not None:
                    module = shapes.wrapped(module)
                self._unwrapped.append((Slot(self._namespace, name), name, wrapper, module))
                self._namespace[name] = module

    def close(self, names: Iterable[str]) -> None:
        """`names` are all that plain cells have used or bound since `open`."""
        twins = {id(twin): (twin, own) for own, twin in self._shown.values() if twin is not own and not callable(own)}
        seen: dict[int, Any] = {}

        def restore(obj: Any) -> Any:
            if id(obj) not in seen:
                seen[id(obj)] = obj
                own = twins[id(obj)][1] if id(obj) in twins else obj
                if isinstance(obj, torch.Tensor) and self._is_away(obj):
                    self._resident[own] = True
                if own is not obj:
                    return own
                seen[id(obj)] = _rewrite(obj, restore)
            return twins[id(obj)][1] if id(obj) in twins else seen[id(obj)]

        if twins or torch.cuda.is_initialized():
            for holder in [*(Slot(self._namespace, name) for name in names), *(own for own, _ in self._shown.values())]:
                if not isinstance(holder, torch.Tensor):
                    restore(holder)
        for twin, own in twins.values():
            if isinstance(own, torch.Tensor):
                _write_back(own, twin)
        for obj in seen.values():
            if isinstance(obj, torch.optim.Optimizer):
                _follow_parameters(obj)
        for holder, key, wrapper, module in self._unwrapped:
            shape = shapes.shape_of(holder)
            assert shape is not None
            shape.put(holder, [(k, wrapper if v is module and k == key else v) for k, v in shape.get(holder)])
        for module, cls, hooks in self._sharded:
            module.__class__ = cls
            for table, before in hooks:
                merged = before | table
                table.clear()
                table.update(merged)
        self._shown, self._unwrapped, self._sharded = {}, [], []

    def _show(self, obj: Any) -> Any:
        if id(obj) not in self._shown:
            self._shown[id(obj)] = obj, obj
            self._shown[id(obj)] = obj, self._plain(obj)
        return self._shown[id(obj)][1]

    def _plain(self, obj: Any) -> Any:
        if (module := shapes.wrapped(obj)) is not None:
            return self._show(module)
        if isinstance(obj, torch.Tensor):
            away = self._is_away(obj) and obj not in self._resident
            return _twin(obj) if away or dtensors.is_shard(obj) else obj
        if isinstance(obj, torch.nn.Module):
            self._unshard(obj)
        if (shape := shapes.shape_of(obj)) and shape.has_children and len(items := shape.get(obj)) <= _MOST_SEARCHED:
            self._unwrapped += [(obj, k, v, self._show(v)) for k, v in items if shapes.wrapped(v) is not None]
        return _rewrite(obj, self._show)

    def _unshard(self, module: torch.nn.Module) -> None:
        """Take off the class and the hooks with which FSDP and tensor parallelism would communicate."""
        cls, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            raise NbddpError(
                "A plain cell of an exported script cannot use a FullyShardedDataParallel model. "
                "Use it in a %%ddp cell, or shard it with fully_shard."
            )
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()
            module.__class__ = next(base for base in cls.__mro__[1:] if issubclass(base, torch.nn.Module))
        hooks = []
        for name, table in vars(module).items():
            if name.endswith("_hooks") and isinstance(table, dict) and any(map(_communicates, table.values())):
                hooks.append((table, dict(table)))
                for key in [key for key, hook in table.items() if _communicates(hook)]:
                    del table[key]
        if hooks or type(module) is not cls:
            self._sharded.append((module, cls, hooks))


def _communicates(hook: Any) -> bool:
    hook = getattr(hook, "func", getattr(hook, "hook", hook))
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")


def _rewrite(obj: Any, replace: Callable[[Any], Any]) -> Any:
    """Pass what `obj` holds through `replace`: in place, or for a tuple, into a new one."""
    shape = shapes.shape_of(obj)
    if isinstance(obj, torch.Tensor) or not (isinstance(obj, tuple) or (shape and shape.has_children)):
        return obj

    def swap(part: Any) -> Any:
        return part if shapes.is_atom(part) else replace(part)

    items = shapes.children(obj, shape)
    if len(items) > _MOST_SEARCHED and all(swap(value) is value for _, value in (items[0], items[-1])):
        return obj
    new = [(swap(key), swap(value)) for key, value in items]
    if all(a is c and b is d for (a, b), (c, d) in zip(items, new, strict=True)):
        return obj
    if shape is None:
        return getattr(obj, "_make", type(obj))([value for _, value in new])
    shape.put(obj, new)
    return obj


def _twin(tensor: Any) -> torch.Tensor:
    whole = tensor.detach().full_tensor() if dtensors.is_shard(tensor) else tensor.detach()
    twin: torch.Tensor = whole.to("cpu", copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        twin = torch.nn.Parameter(twin, requires_grad=False)
    if tensor.is_leaf:
        twin.requires_grad_(tensor.requires_grad).grad = None if tensor.grad is None else _twin(tensor.grad)
    return twin


def _write_back(own: Any, twin: torch.Tensor) -> None:
    if dtensors.is_shard(own):
        if own.is_leaf:
            dtensors.take_part(own, twin.detach(), twin.grad, twin.requires_grad)
        return
    with torch.inference_mode(own.is_inference()):
        if (own.shape, own.dtype) != (twin.shape, twin.dtype):
            own.data = twin.detach().to(own.device)
        elif own.layout is not torch.strided or not torch.equal(own.detach().cpu(), twin.detach().cpu()):
            own.data.copy_(twin.detach())
        if own.is_leaf:
            own.requires_grad_(twin.requires_grad).grad = None if twin.grad is None else twin.grad.to(own.device)


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """State that a plain cell made for a twin goes where the parameter is."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if type(value) is torch.Tensor and key != "step":
                sharded = dtensors.is_shard(parameter) and value.shape == parameter.shape
                state[key] = dtensors.part_of(parameter, value) if sharded else value.to(parameter.device)

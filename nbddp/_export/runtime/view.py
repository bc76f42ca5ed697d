"""Shows variables to plain cells as a notebook would have them, in each of an exported script's processes.

Wrappers give way to the modules that they wrap, and sharded or GPU tensors to whole twins on the CPU. The originals
are set aside rather than moved, because moving a parameter silently detaches it from DDP's reducer. `close` puts the
ranks' forms back, with what the plain cells have changed.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbddp._compat.pytorch.fsdp import is_fully_sharded
from nbddp._compat.pytorch.modules import hook_tables
from nbddp._errors import NbddpError
from nbddp._export.runtime import holders
from nbddp._export.runtime.holders import unwrapped
from nbddp._objects.kinds import dtensors
from nbddp._objects.kinds.attachments import frameworks_hooks


class View:
    """`is_away` tells the tensors that a plain cell would not find where they are."""

    def __init__(
        self, namespace: dict[str, Any], is_away: Callable[[torch.Tensor], bool] = lambda t: t.is_cuda
    ) -> None:
        self._namespace, self._is_away = namespace, is_away
        #: The tensors that plain cells themselves put on a GPU.
        self._resident = WeakIdKeyDictionary()
        self._names: set[str] = set()
        self._shown = holders.Replacement(self._plain)
        #: Closing it puts wrappers and FSDP's classes and hooks back.
        self._undo = contextlib.ExitStack()

    @property
    def has_residents(self) -> bool:
        return len(self._resident) > 0

    def open(self, names: Collection[str]) -> None:
        """Every rank must pass the same names, since putting a sharded tensor together is a collective."""
        namespace = self._namespace
        for name, value in list(namespace.items()):  # even in a cell that was edited to use one that `uses` lacks
            if (module := unwrapped(value)) is not value:
                self._undo.callback(self._wrap_again, namespace, name, value, module)
                namespace[name] = module
        self._names.update(names)
        self._shown.through(namespace, names)

    def close(self, bound: Iterable[str]) -> None:
        """`bound` has the names that plain cells have bound since `open`, and that may hold twins too."""
        shown = self._shown.met.values()
        originals = {id(twin): own for own, twin in shown if twin is not own and unwrapped(own) is own}

        def original(obj: Any) -> Any:
            own = originals.get(id(obj), obj)
            if _is_tensor(obj) and self._is_away(obj):
                self._resident[own] = True
            return own

        restored = holders.Replacement(original)
        if originals or torch.cuda.is_initialized():
            # A plain cell may have dropped a holder of twins that some other variable still has.
            dropped = [own for own, _ in shown if not _is_tensor(own)]
            restored.through(self._namespace, self._names.union(bound), also=dropped)
        for own, twin in shown:
            if _is_tensor(own) and twin is not own:
                _write_back(own, twin)
        for obj, _ in restored.met.values():
            if issubclass(type(obj), torch.optim.Optimizer):
                _follow_parameters(obj)
        self._undo.close()
        self._names.clear()
        self._shown.met.clear()

    def _plain(self, obj: Any) -> Any:
        if _is_tensor(obj):
            away = self._is_away(obj) and obj not in self._resident
            return _twin(obj) if away or dtensors.is_shard(obj) else obj
        if (module := unwrapped(obj)) is not obj:
            return module
        if issubclass(type(obj), torch.nn.Module):
            self._unshard(obj)
        if not issubclass(type(obj), tuple):  # a tuple is replaced, and the original keeps its wrappers
            for key, value in holders.searched(obj):
                if (module := unwrapped(value)) is not value:
                    self._undo.callback(self._wrap_again, obj, key, value, module)
        return obj

    def _wrap_again(self, holder: Any, key: Any, wrapper: Any, module: Any) -> None:
        """Unless a plain cell has put something else there."""
        if holder is not self._namespace:
            items = holders.items(holder)
            holders.refilled(holder, [(k, wrapper if v is module and k == key else v) for k, v in items])
        elif holder.get(key) is module:
            holder[key] = wrapper

    def _unshard(self, module: Any) -> None:
        """Take off the class and the hooks with which FSDP and tensor parallelism would communicate."""
        cls, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            raise NbddpError(
                "A plain cell of an exported script cannot use a FullyShardedDataParallel model. "
                "Use it in a %%ddp cell, or shard it with fully_shard."
            )
        if is_fully_sharded(module):
            module.reshard()
            self._undo.callback(setattr, module, "__class__", cls)
            module.__class__ = next(base for base in cls.__mro__[1:] if issubclass(base, torch.nn.Module))
        # All are found before any is removed, since a table of flags is judged by the hooks that it describes.
        theirs = {name: frameworks_hooks(vars(module), name) for name in hook_tables() if vars(module).get(name)}
        for name, hooks in theirs.items():
            table = vars(module)[name]
            self._undo.callback(_put_hooks_back, table, dict(table), hooks)
            for key in hooks:
                del table[key]


def _put_hooks_back(table: dict[int, Any], before: dict[int, Any], removed: dict[int, Any]) -> None:
    """In their old order, and ahead of those that plain cells have added."""
    merged = {key: hook for key, hook in before.items() if key in removed or key in table} | table
    table.clear()
    table.update(merged)


def _is_tensor(obj: Any) -> bool:
    """Not `isinstance`, which would ask a proxy for its `__class__`."""
    return issubclass(type(obj), torch.Tensor)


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
        for key, value in state.items():
            if _is_tensor(parameter) and type(value) is torch.Tensor and key != "step":
                sharded = dtensors.is_shard(parameter) and value.shape == parameter.shape
                state[key] = dtensors.part_of(parameter, value) if sharded else value.to(parameter.device)

"""What a checkpoint holds of each object, and how that is put back in place. Every rank calls these together.

A *state* is made only of what `torch.load(weights_only=True)` takes, with whole tensors on the CPU.
"""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from nbddp._compat.pytorch.compiled import uncompiled
from nbddp._objects.kinds import dtensors
from nbddp._training import world
from nbddp._training.collectives.exchange import group_for

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
#: The key of a dict that stands for a NumPy array.
_ARRAY = "nbddp.ndarray"


def unwrapped(obj: Any) -> Any:
    while isinstance(obj, nn.Module):
        inner = (
            obj.module if isinstance(obj, nn.parallel.DistributedDataParallel | nn.DataParallel) else uncompiled(obj)
        )
        if inner is obj:
            break
        obj = inner
    return obj


def has_state(obj: Any) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def can_be_restored(obj: Any) -> bool:
    return has_state(obj) or isinstance(obj, torch.Tensor | np.ndarray | torch.Generator | dict | list | set | deque)


def outline(obj: Any) -> list[str]:
    """What must be the same for a state to fit."""
    obj = unwrapped(obj)
    if isinstance(obj, nn.Module):
        tensors = [*obj.named_parameters(), *obj.named_buffers()]
        # A buffer may grow, as a metric's does.
        return [f"{name} of shape {tuple(t.shape)}" if isinstance(t, nn.Parameter) else name for name, t in tensors]
    if isinstance(obj, torch.optim.Optimizer):
        shapes = [tuple(p.shape) for group in obj.param_groups for p in group["params"]]
        groups = f"groups of {[len(group['params']) for group in obj.param_groups]} parameters"
        return [type(obj).__name__, groups, *(f"a parameter of shape {shape}" for shape in shapes)]
    if isinstance(obj, torch.Tensor | np.ndarray):
        return [f"shape {tuple(obj.shape)}"]
    return ["a dict" if isinstance(obj, dict) else f"a {type(obj).__name__}"]


def state_of(obj: Any, path: str, copying: bool = True) -> Any:
    """Without `copying` it is only a check, or one rank's part in making sharded tensors whole."""
    obj = unwrapped(obj)
    if type(obj) in _PLAIN:
        return obj
    if isinstance(obj, torch.Tensor):
        whole = obj.detach().full_tensor() if dtensors.is_shard(obj) else obj.detach()  # type: ignore[attr-defined]
        return whole.to("cpu", copy=True) if copying else None
    if isinstance(obj, np.generic):
        return obj.item()
    if isinstance(obj, np.ndarray) and obj.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(obj.copy())}
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if has_state(obj):
        return _state_dict_of(obj, path, copying)
    if isinstance(obj, Mapping):
        made: Any = type(obj)() if type(obj) in (OrderedDict, Counter) else {}
        for key, value in obj.items():
            made[state_of(key, path)] = state_of(value, f"{path}[{key!r}]", copying)
        if type(obj) is OrderedDict:
            vars(made).update(copy.deepcopy(vars(obj)))  # the versions of a model's layers
        return made
    if isinstance(obj, list | tuple | set | deque):
        kind: Any = next((kind for kind in (tuple, set) if isinstance(obj, kind)), list)
        return kind(state_of(value, f"{path}[{index}]", copying) for index, value in enumerate(obj))
    raise TypeError(
        f"{path} is a {type(obj).__name__}, which a checkpoint cannot hold. It takes whatever has a state_dict, "
        "prepared loaders, tensors, arrays, and dicts and lists of plain values."
    )


def _state_dict_of(obj: Any, path: str, copying: bool) -> Any:
    if hasattr(obj, "consolidate_state_dict"):  # ZeRO's optimizer, of which each rank has a part
        obj.consolidate_state_dict(0)
        if world.rank() != 0:
            return None
    return state_of(obj.state_dict(), f"{path}.state_dict()", copying)


def restore(obj: Any, state: Any) -> Any:
    """Returns `obj` if it could be changed in place, and else what is to take its place."""
    inner = unwrapped(obj)
    if isinstance(inner, torch.optim.Optimizer):
        inner.load_state_dict(_for_optimizer(inner, _thawed(state)))
    elif isinstance(inner, nn.Module):
        own = inner.state_dict() if dtensors.may_exist() else {}
        loaded = copy.copy(state)
        loaded.update({name: _like(own.get(name), _thawed(value, copying=False)) for name, value in state.items()})
        inner.load_state_dict(loaded)
    elif has_state(inner):
        inner.load_state_dict(_thawed(state))
    elif isinstance(obj, torch.Generator):
        obj.set_state(state.clone())
    elif isinstance(obj, torch.Tensor) and isinstance(state, torch.Tensor):
        if obj.shape != state.shape:
            return state.to(obj.device, copy=True)
        with torch.no_grad():
            obj.copy_(_like(obj, state))
    elif isinstance(obj, np.ndarray) and obj.shape == np.shape(array := _thawed(state)):
        obj[...] = array
    elif isinstance(obj, dict) and isinstance(state, dict):
        items = {key: restore(obj.get(key), value) for key, value in state.items()}
        obj.clear()
        for key, value in items.items():
            obj[key] = value
    elif isinstance(obj, list | deque | set) and isinstance(state, list | set):
        members = [restore(old, new) for old, new in zip([*obj, *[None] * len(state)], state, strict=False)]
        obj.clear()
        (obj.update if isinstance(obj, set) else obj.extend)(members)
    elif isinstance(obj, tuple) and isinstance(state, tuple) and len(obj) == len(state):
        return tuple.__new__(type(obj), map(restore, obj, state))
    else:
        return _thawed(state)
    return obj


def _thawed(state: Any, copying: bool = True) -> Any:
    """A copy, since the state may be put back twice, and is mapped from its file."""
    if isinstance(state, torch.Tensor):
        return state.clone() if copying else state
    if isinstance(state, dict):
        if _ARRAY in state:
            return state[_ARRAY].numpy().copy()
        made = copy.copy(state)
        for key, value in state.items():
            made[key] = _thawed(value, copying)
        return made
    return type(state)(_thawed(value, copying) for value in state) if type(state) in (list, tuple, set) else state


def _like(own: Any, whole: Any) -> Any:
    """This rank's shard of `whole`, if `own` is sharded."""
    if not (dtensors.is_shard(own) and isinstance(whole, torch.Tensor) and whole.shape == own.shape):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(own.device), own.device_mesh, own.placements, src_data_rank=None)


def _for_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, of_one in state.get("state", {}).items():
        if type(index) is int and isinstance(of_one, dict):
            of_one.update({name: _like(parameters[index], value) for name, value in of_one.items()})
    return state


def _parameters(objects: Any) -> Iterator[torch.Tensor]:
    for obj in objects.values() if isinstance(objects, dict) else objects:
        if isinstance(obj, nn.Module):
            yield from obj.parameters()
        elif isinstance(obj, torch.Tensor) and obj.requires_grad and obj.is_leaf:
            yield obj
        elif isinstance(obj, dict | list | tuple):
            yield from _parameters(obj)


def gradients_of(objects: Mapping[str, Any], copying: bool) -> list[Any]:
    """The means over ranks. Under `no_sync` each has its own, and from the mean they go on to the same result."""
    parameters, found = list(dict.fromkeys(_parameters(objects))), []
    held = torch.tensor([p.grad is not None for p in parameters], dtype=torch.uint8, device="cpu")
    if world.world_size() > 1 and parameters:
        dist.all_reduce(held, dist.ReduceOp.MAX, group_for(held))
    for parameter, anywhere in zip(parameters, held.tolist(), strict=True):
        grad = parameter.grad
        if anywhere and world.world_size() > 1 and not dtensors.is_shard(parameter):
            grad = torch.zeros_like(parameter) if grad is None else grad.to_dense().clone()
            dist.all_reduce(grad, group=group_for(grad))
            grad /= world.world_size()
            grad = grad.to_sparse(1) if parameter.grad is not None and parameter.grad.is_sparse else grad
        found.append(state_of(grad, "a gradient", copying))
    return found


def restore_gradients(objects: Mapping[str, Any], gradients: list[Any]) -> None:
    for parameter, grad in zip(dict.fromkeys(_parameters(objects)), gradients, strict=False):
        parameter.grad = (
            None if grad is None else _like(parameter, grad.to(parameter.device, parameter.dtype, copy=True))
        )

"""Placement belongs to a module, and not to each of its tensor objects. Runs on both sides, and moves nothing itself.

`.to()`, `.float()` and a metric's `reset()` put new tensors in a module's slots. On the other side such a tensor goes
where the slot's last one was, and one in a new slot goes where the rest of the model is. So a model stays whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from nbddp._compat.pytorch.modules import own_buffers, own_children, own_parameters

Place = TypeVar("Place", bound=Hashable)


def slots(module: Any) -> dict[str, torch.Tensor]:
    """Its own parameters, buffers and tensor attributes, by name."""
    found = {**vars(module), **own_parameters(module), **own_buffers(module)}
    return {name: value for name, value in found.items() if issubclass(type(value), torch.Tensor)}


def _children(module: Any) -> list[Any]:
    return [child for child in own_children(module).values() if isinstance(child, torch.nn.Module)]


def places(
    modules: Sequence[Any], before: Callable[[Any], Mapping[str, Place]], follows: Callable[[Any], bool]
) -> Iterator[tuple[torch.Tensor, Place]]:
    """Where each tensor of these modules belongs, as far as that follows from where their slots were `before`.

    `.to()` leaves a plain attribute alone, so a new one goes with its module only if it `follows`.
    """
    known = {id(module): before(module) for module in modules}
    spread: dict[int, set[Place]] = {}

    def spread_of(module: Any) -> set[Place]:
        """The places that the parameters and buffers in and under it had."""
        if id(module) not in spread:
            own = spread[id(module)] = {p for name, p in known.get(id(module), {}).items() if name not in vars(module)}
            own.update(*map(spread_of, _children(module)))
        return spread[id(module)]

    inner = {id(child) for module in modules for child in _children(module)}
    pending: list[tuple[Any, set[Place]]] = [(module, set()) for module in modules if id(module) not in inner]
    seen: set[int] = set()
    while pending:
        module, around = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        homes = spread_of(module) or around
        pending += ((child, homes) for child in _children(module))
        for name, tensor in slots(module).items():
            if name in known.get(id(module), ()):
                yield tensor, known[id(module)][name]
            elif len(homes) == 1 and (name not in vars(module) or follows(tensor)):
                yield tensor, next(iter(homes))


def device_of(module: Any) -> torch.device | None:
    """Where its first parameter or buffer is; else where its children are; else where its first tensor attribute is."""
    registered = (t.device for t in (*own_parameters(module).values(), *own_buffers(module).values()) if t is not None)
    below = filter(None, map(device_of, _children(module)))
    attributes = (tensor.device for tensor in slots(module).values())
    return next(itertools.chain(registered, below, attributes), None)

"""Modules, optimizers, schedulers and samplers: instances about which nbddp knows a little more than pickle does."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from nbddp._integrations import trainers
from nbddp._integrations.fsdp import resharding
from nbddp._objects import module_placement
from nbddp._objects.kinds import attachments, dtensors, tensors
from nbddp._objects.kinds.instances import NEW, Objects
from nbddp._protocol.records import Record, Trait

if TYPE_CHECKING:
    from nbddp._objects.patch import Patch
    from nbddp._objects.table import Table

_RECIPE = "_nbddp_sharding"
#: These keep their `device` in an attribute, which only their own `to` updates.
_REMEMBERING = dict.fromkeys(("lightning._DeviceDtypeModuleMixin", "torchmetrics.Metric"))


class _Modules(Objects):
    def reduced(self, obj: Any) -> Any:
        rest: list[Any] = []
        if resharding.is_fully_sharded(obj):  # its class is made up, and has the module's own as its last base
            make, args, state = NEW, (type(obj).__bases__[-1],), dict(vars(obj))
            state.pop("_compiled_call_impl", None)
        elif "parametrizations" in vars(obj).get("_modules", ()):  # torch forbids pickling, as the class is made up
            make, args, state = NEW, (type(obj),), dict(vars(obj))
        else:
            value: list[Any] = [*super().reduced(obj), None]
            make, args, state, *rest = value
        if type(state) is dict:
            state = attachments.without(state)
            if recipe := _recipe_of(obj):
                state[_RECIPE] = tuple(recipe)
        return make, args, state, *rest

    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE | (Trait.SHARDED if _recipe_of(obj) or resharding.is_fully_sharded(obj) else 0)

    def set_state(self, obj: Any, state: Any) -> None:
        if type(state) is dict:
            if recipe := state.pop(_RECIPE, None):
                resharding.recipes[obj] = resharding.Recipe(*recipe)
            elif _recipe_of(obj) and not resharding.is_fully_sharded(obj):
                del resharding.recipes[obj]
            state = attachments.with_own(obj, state)
            if type(obj).__setstate__ is not torch.nn.Module.__setstate__:
                # It expects a new object, and may wrap methods that are wrapped already, as a torchmetrics Metric does.
                for name in attachments.without(vars(obj)).keys() - state.keys():
                    if callable(getattr(type(obj), name, None)):
                        del vars(obj)[name]
        super().set_state(obj, state)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        present = {name: vars(obj)[name] for name in attachments.HOOK_TABLES if old and vars(obj).get(name)}
        was = vars(obj).get("_device")
        super().fill(obj, state, record, patch, old)
        if present:  # filling has dropped the tables that the other side has emptied
            vars(obj).update(attachments.own_hooks_among(present, vars(obj)))
        if "_device" in vars(obj) and trainers.stock_name(type(obj), _REMEMBERING):
            patch.at_end(lambda: _correct_device(obj, was, patch.table.in_notebook), last=True)
        if not patch.table.in_notebook and _recipe_of(obj) and not resharding.is_fully_sharded(obj):
            patch.at_end(lambda: resharding.restore(patch, obj), last=True)


def _correct_device(module: Any, before: torch.device | None, in_notebook: bool) -> None:
    """One with no tensor to go by stays where it was, unless the notebook has moved it to a GPU."""
    if in_notebook:
        fallback = before or torch.device("cpu")
    else:
        fallback = before if before and before.type != "cpu" else module._device
    vars(module)["_device"] = module_placement.device_of(module) or fallback


def _recipe_of(module: Any) -> resharding.Recipe | None:
    return resharding.recipes.get(module) if resharding.recipes and isinstance(module, Hashable) else None


class _Optimizers(Objects):
    def reduced(self, obj: Any) -> Any:
        cls: Any = type(obj)
        stock = cls.__getstate__ is torch.optim.Optimizer.__getstate__
        # The stock `__getstate__` drops hooks, a scheduler's link to `step`, and whatever a subclass keeps.
        return (NEW, (type(obj),), dict(vars(obj))) if stock else super().reduced(obj)

    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        if not patch.table.in_notebook and dtensors.may_exist():
            patch.at_end(lambda: resharding.follow_parameters(patch), last=True)


def optimizers_in(table: Table) -> list[Any]:
    found = (entry.obj for entry in table.entries.values() if entry.record and entry.record.traits & Trait.TRAINABLE)
    return [obj for obj in found if issubclass(type(obj), torch.optim.Optimizer) and "state" in vars(obj)]


def follow_parameters(optimizer: Any, patch: Patch) -> None:
    """An optimizer's state follows its parameter's device, except step counts, which torch keeps on the CPU."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                follows = name != "step" or group.get("fused") or group.get("capturable")
                if not follows or not isinstance(value, torch.Tensor) or not tensors.is_movable(value):
                    continue
                if value.device != parameter.device and not dtensors.is_shard(parameter):
                    patch.move(value, str(parameter.device))


class _WithTraits(Objects):
    def __init__(self, traits: int) -> None:
        self._traits = traits

    def traits(self, obj: Any) -> int:
        return self._traits


MODULE, OPTIMIZER = _Modules(), _Optimizers()
SCHEDULER = _WithTraits(Trait.TRAINABLE | Trait.SCHEDULER)
SAMPLER, DATA = _WithTraits(Trait.SIZED), _WithTraits(0)

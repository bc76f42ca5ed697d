"""Modules, optimizers, schedulers and samplers: instances about which nbddp knows a little more than pickle does."""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch

from nbddp._protocol.records import Record, Trait
from nbddp._state.kinds.objects import NEW, Objects

if TYPE_CHECKING:
    from nbddp._state.patch import Patch

#: A dozen of these are empty in nearly every module, and records for them would be most of a model's cost.
_HOOK_TABLES = frozenset(name for name, value in vars(torch.nn.Module()).items() if isinstance(value, OrderedDict))
_HOOK_TABLES -= {"_parameters", "_buffers", "_modules"}
_FSDP_ATTRIBUTES = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


def is_fully_sharded(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _is_fsdp_hook(hook: Any) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.fsdp")


class _Modules(Objects):
    def reduced(self, obj: Any) -> Any:
        if is_fully_sharded(obj):
            obj.reshard()
            make, args, state, rest = NEW, (type(obj).__bases__[1],), dict(vars(obj)), []
            for name in ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
                hooks = vars(obj)[name.removesuffix("_with_kwargs")]
                state[name] = OrderedDict(item for item in state[name].items() if not _is_fsdp_hook(hooks[item[0]]))
        elif "parametrizations" in vars(obj).get("_modules", ()):  # torch forbids pickling, as the class is made up
            make, args, state, rest = NEW, (type(obj),), dict(vars(obj)), []
        else:
            make, args, state, *rest = *super().reduced(obj), None
        if type(state) is dict:
            state = {name: value for name, value in state.items() if name not in _HOOK_TABLES or value}
            if "_is_fsdp_managed_module" in state:
                state = {name: value for name, value in state.items() if not name.startswith(_FSDP_ATTRIBUTES)}
                for name in ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
                    state.pop(name, None)
        return make, args, state, *rest

    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE | (Trait.SHARDED if is_fully_sharded(obj) else 0)

    def set_state(self, obj: Any, state: Any) -> None:
        if type(state) is dict:
            if "_is_fsdp_managed_module" in vars(obj):
                state = {name: value for name, value in state.items() if name not in _HOOK_TABLES}
            state = {name: vars(obj).get(name, OrderedDict()) for name in sorted(_HOOK_TABLES)} | state
        super().set_state(obj, state)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        if old is not None and "_is_fsdp_managed_module" in vars(obj):
            old = old._replace(attributes=None)  # its hook tables are FSDP's, and stay
        super().fill(obj, state, record, patch, old)


class _Optimizers(Objects):
    def reduced(self, obj: Any) -> Any:
        stock = type(obj).__getstate__ is torch.optim.Optimizer.__getstate__
        # The stock `__getstate__` drops hooks, a scheduler's link to `step`, and whatever a subclass keeps.
        return (NEW, (type(obj),), dict(vars(obj))) if stock else super().reduced(obj)

    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        patch.optimizers.append(obj)


def follow_parameters(optimizer: Any, patch: Patch) -> None:
    """An optimizer's state follows its parameter's device, except step counts, which torch keeps on the CPU."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                follows = name != "step" or group.get("fused") or group.get("capturable")
                if follows and isinstance(value, torch.Tensor) and value.device != parameter.device:
                    patch.move(value, str(parameter.device))


class _WithTraits(Objects):
    def __init__(self, traits: int) -> None:
        self._traits = traits

    def traits(self, obj: Any) -> int:
        return self._traits


MODULE, OPTIMIZER = _Modules(), _Optimizers()
SCHEDULER, SAMPLER, DATA = _WithTraits(Trait.TRAINABLE), _WithTraits(Trait.SIZED), _WithTraits(0)

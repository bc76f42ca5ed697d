"""Modules, optimizers, schedulers and samplers: instances about which nbddp knows a little more than pickle does.

Runs wherever they are scanned or patched. A module travels as the plain module, without frameworks' `attachments`.
"""

from __future__ import annotations

from typing import Any

import torch

from nbddp._compat.pytorch import modules
from nbddp._objects.kinds import attachments, dtensors, tensors
from nbddp._objects.kinds.base import CONTAINERS, Form, Patching, Scanning, form_of
from nbddp._objects.kinds.instances import NEW, Objects, WithTraits, checked, pickles_plainly
from nbddp._objects.table import Table
from nbddp._protocol.records import Record, Trait


class Modules(Objects):
    def reduced(self, obj: Any) -> Any:
        value: list[Any] = [*self._reduced_in_full(obj), None]
        make, args, state, *rest = value
        return make, args, attachments.detached(obj, state) if type(state) is dict else state, *rest

    def _reduced_in_full(self, obj: Any) -> Any:
        for attachment in attachments.REGISTERED:
            if cls := attachment.plain_class(obj):
                return NEW, (cls,), {name: value for name, value in vars(obj).items() if name != modules.COMPILED_CALL}
        if "parametrizations" in modules.own_children(obj):  # torch forbids pickling, as the class is made up
            return NEW, (type(obj),), dict(vars(obj))
        return super().reduced(obj)

    def form(self, obj: Any, scan: Scanning) -> Form | None:
        cls: Any = type(obj)
        own = vars(obj)
        if self is not MODULE or not scan.once(_pickles_as_a_module, cls):
            return None
        state = attachments.detached(obj, own)
        state.pop(modules.COMPILED_CALL, None)
        held = set(map(id, own.values()))

        def is_referred_to(value: Any) -> bool:
            return scan.knows(value) or (type(value) in CONTAINERS and id(value) in held)

        return form_of((cls, self.traits(obj)), (*state, *state.values()), is_referred_to)

    def traits(self, obj: Any) -> int:
        traits = Trait.TRAINABLE
        for attachment in attachments.REGISTERED:
            traits |= attachment.traits(obj)
        return traits

    def set_state(self, obj: Any, state: Any) -> None:
        if type(state) is dict:
            state = attachments.attached(obj, state)
            if type(obj).__setstate__ is not torch.nn.Module.__setstate__:
                # It expects a new object, and may wrap methods that are wrapped already.
                for name in attachments.detached(obj, vars(obj)).keys() - state.keys():
                    if callable(getattr(type(obj), name, None)):
                        del vars(obj)[name]
        super().set_state(obj, state)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        before = dict(vars(obj))
        super().fill(obj, state, record, patch, old)
        if old:
            attachments.keep_hooks(obj, before)
        for attachment in attachments.REGISTERED:
            attachment.module_filled(obj, before, patch)


def _pickles_as_a_module(cls: Any) -> bool:
    return cls.__getstate__ is torch.nn.Module.__getstate__ and pickles_plainly(cls)


class _Optimizers(Objects):
    def reduced(self, obj: Any) -> Any:
        cls: Any = type(obj)
        stock = cls.__getstate__ is torch.optim.Optimizer.__getstate__
        # The stock `__getstate__` drops hooks, a scheduler's link to `step`, and whatever a subclass keeps.
        return (NEW, (type(obj),), dict(vars(obj))) if stock else super().reduced(obj)

    def traits(self, obj: Any) -> int:
        # One with a group, as ZeRO's, has only this rank's share of the state.
        return Trait.TRAINABLE | (Trait.SIZED if "process_group" in vars(obj) else 0)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        for attachment in attachments.REGISTERED:
            attachment.optimizer_filled(obj, patch)


def optimizers_in(table: Table) -> list[Any]:
    found = (entry.obj for entry in table.entries.values() if entry.record and entry.record.traits & Trait.TRAINABLE)
    return [obj for obj in found if issubclass(type(obj), torch.optim.Optimizer) and "state" in vars(obj)]


def follow_parameters(optimizer: Any, patch: Patching) -> None:
    """An optimizer's state follows its parameter's device, except step counts, which torch keeps on the CPU."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                follows = name != "step" or group.get("fused") or group.get("capturable")
                if not follows or not isinstance(value, torch.Tensor) or not tensors.is_movable(value):
                    continue
                if value.device != parameter.device and not dtensors.is_shard(parameter):
                    patch.move(value, str(parameter.device))


MODULE, OPTIMIZER = checked(Modules()), checked(_Optimizers())
SCHEDULER = checked(WithTraits(Trait.TRAINABLE | Trait.SCHEDULER))
SAMPLER, DATA = checked(WithTraits(Trait.SIZED)), checked(WithTraits(0))

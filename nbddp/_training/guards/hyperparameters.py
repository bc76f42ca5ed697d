"""The guard against settings that differ between ranks that train one model together. Runs on ranks.

It has two usual causes: a sweep with one setting on each GPU, and a scheduler that follows a rank's own loss.
An optimizer's settings are followed from step to step, since they may differ for a while and then agree again.
"""

from __future__ import annotations

import numbers
import sys
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp import _host
from nbddp._compat.pytorch import ddp_steps
from nbddp._training import world
from nbddp._training.guards import evidence, naming, settings_in_code

_GUARD = "hyperparameters"
_MOST_OPTIMIZERS = 64  # in a cell: an inner loop may make one at every step
_SCHEDULER = "If a scheduler such as ReduceLROnPlateau follows a rank's own loss, give it nbddp.mean(loss). "


class _Watch:
    """One optimizer of a shared model, in one cell."""

    def __init__(self, optimizer: torch.optim.Optimizer, groups: list[int]) -> None:
        self.optimizer, self._groups, self._number = weakref.ref(optimizer), groups, len(_watches)
        self._name = naming.describe("optimizer", lambda value: value is optimizer, lambda _: False)
        self._steps = 0
        self._settings: dict[str, list[Any]] = {}
        #: By setting, a digest of the values that it has had, and of the steps at which it took them.
        self._histories: dict[str, int] = {}
        self._offer("first", {"class": type(optimizer).__name__})

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self._steps += 1
        if (settings := self._read(optimizer)) != self._settings:
            for name, values in settings.items():
                if values != self._settings.get(name):
                    self._histories[name] = zlib.crc32(f"{self._steps} {values}".encode(), self._histories.get(name, 0))
            self._settings = settings
        if self._steps in (1, 64, 512) or self._steps % 2048 == 0:  # a long run is told before it is over
            self._offer(self._steps, self._histories)

    def end(self) -> None:
        # Ranks that took different numbers of steps, as under `join`, are not compared.
        self._offer(self._steps, self._histories)
        if optimizer := self.optimizer():
            self._offer(f"after {self._steps}", self._read(optimizer))

    def _read(self, optimizer: torch.optim.Optimizer) -> dict[str, list[Any]]:
        groups = [optimizer.param_groups[index] for index in self._groups if index < len(optimizer.param_groups)]
        return {name: [_plain(group.get(name)) for group in groups] for name in optimizer.defaults}

    def _offer(self, when: object, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            what = (
                f"the learning rates of {self._name} differ" if name == "lr" else f"the {name} of {self._name} differs"
            )
            _compare(f"optimizer {self._number} {name} {when}", value, what, _SCHEDULER * (name == "lr"))


_watch_of: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Watch | None] = weakref.WeakKeyDictionary()
_watches: list[_Watch] = []
_shared: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models whose gradients this cell averages
_has_shared = False  # in any cell
_has_bypassed = False  # in this cell
_prepared = 0  # models, in this cell
_variables: list[tuple[str, object, str]] = []  # offered after the optimizer's settings, which say more


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    ddp_steps.observe_forward(_saw_forward)


def preparing(model: nn.Module) -> None:
    """`prepare` is about to make the ranks' models into one."""
    global _prepared
    if not naming.active(_GUARD) or not any(parameter.requires_grad for parameter in model.parameters()):
        return
    _prepared += 1
    for what, values in settings_in_code.of_layers(model).items():
        _compare(f"model {_prepared} {what}", zlib.crc32(repr(values).encode()), f"{what} differs")
    for key, name, value in settings_in_code.of_callers():
        _variables.append((f"variable {_prepared} {key}", value, f"`{name}` differs"))


def averaging(wrapper: DistributedDataParallel) -> None:
    """The model is being trained through its wrapper."""
    global _has_shared
    _has_shared = True
    model = ddp_steps.model_of(wrapper)
    # Subgroups may train a model each.
    if model is not None and model not in _shared and wrapper.process_group.size() == world.world_size():
        _shared.add(model)


def end_cell() -> None:
    global _prepared, _has_bypassed
    for watch in _watches:
        watch.end()
    _offer_variables()
    if _has_shared:
        evidence.note(evidence.USES_DDP)
    for collection in (_watch_of, _watches, _shared):
        collection.clear()
    _prepared, _has_bypassed = 0, False


def _saw_forward(wrapper: DistributedDataParallel, inputs: object, output: object) -> None:
    if torch.is_grad_enabled():
        averaging(wrapper)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _host.current.guards:
        return
    if optimizer not in _watch_of:
        _watch_of[optimizer] = _start(optimizer)
    if watch := _watch_of[optimizer]:
        watch.step(optimizer)
        _offer_variables()


def _start(optimizer: torch.optim.Optimizer) -> _Watch | None:
    global _has_bypassed
    shared = {id(parameter) for model in _shared for parameter in model.parameters()}
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())

    def is_shared(parameter: torch.Tensor) -> bool:
        if isinstance(parameter, dtensor):
            return bool(parameter.device_mesh.size() == world.world_size())
        return id(parameter) in shared

    holds_shared = [any(map(is_shared, group["params"])) for group in optimizer.param_groups]
    if not any(holds_shared):
        if not _has_bypassed:
            _has_bypassed = True
            evidence.note(evidence.BYPASSED_DDP)
        return None
    if len(_watches) == _MOST_OPTIMIZERS or not naming.active(_GUARD):
        return None
    # Under ZeRO, a rank's part of a group may be empty.
    groups = [index for index, group in enumerate(optimizer.param_groups) if holds_shared[index] or not group["params"]]
    _watches.append(_Watch(optimizer, groups))
    return _watches[-1]


def _plain(value: Any) -> Any:
    """Reading a GPU's tensor would wait for the GPU."""
    if type(value) in (float, bool) or value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1):
        return float(value)
    return [_plain(item) for item in value] if isinstance(value, (tuple, list)) else None


def _offer_variables() -> None:
    while _variables:
        _compare(*_variables.pop(0))


def _compare(key: str, value: object, what: str, advice: str = "") -> None:
    text = f"{what} between ranks, but they train one model together. {advice}{evidence.POINT_TO_MAP}"
    _host.current.compare(f"{_GUARD} {key}", str(value), if_different=text, topic=_GUARD)

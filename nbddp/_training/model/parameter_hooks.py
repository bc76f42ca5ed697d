"""The user's hooks on a prepared model's parameters, which see the whole batch's gradient as in one process. On ranks.

A hook that clips would otherwise clip each rank's part. So the hooks are held back during a backward pass, and run
once the gradients are averaged. That takes no communication, so a hook that only looks may be on one rank alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp import _host
from nbddp._compat.pytorch.autograd import gradient_hooks, version_of
from nbddp._training.model.averaging import average_gradients

Hook = Callable[[torch.Tensor], Any]


class HeldHooks:
    """Those of one backward pass."""

    def __init__(self, parameters: Sequence[nn.Parameter], *, averaged: bool) -> None:
        """Unless all that the pass adds is `averaged` at its end, the hooks must run on this rank's part after all."""
        self._replaced: list[tuple[dict[int, Hook], int, Hook]] = []
        self._earlier: dict[nn.Parameter, torch.Tensor | None] = {}  # what each had accumulated before the pass
        for parameter in parameters:
            for table in gradient_hooks(parameter):
                for key, hook in _users(table):
                    self._replaced.append((table, key, hook))
                    table[key] = _nothing if averaged else functools.partial(_on_own_part, hook, parameter)
            if averaged:
                needed = parameter.grad is not None and _users(gradient_hooks(parameter)[0])
                self._earlier[parameter] = parameter.grad.clone() if needed and parameter.grad is not None else None

    def put_back(self) -> None:
        while self._replaced:
            table, key, hook = self._replaced.pop()
            if key in table:
                table[key] = hook

    def run(self, group: dist.ProcessGroup) -> None:
        """The pass is over, and its gradients are averaged."""
        self.put_back()
        reached = [parameter for parameter in reversed(self._earlier) if parameter.grad is not None]
        if not reached:
            return
        before = _random_state(reached[0].device)
        changed = [parameter for parameter in reached if _run_on_gradient(parameter, self._earlier[parameter])]
        if changed and not torch.equal(before, _random_state(reached[0].device)):
            average_gradients(changed, group)  # each rank drew noise of its own
        for parameter in reached:
            for _, hook in _users(gradient_hooks(parameter)[1]):
                hook(parameter)


def _run_on_gradient(parameter: nn.Parameter, earlier: torch.Tensor | None) -> bool:
    """Returns whether the hooks changed it."""
    total = parameter.grad
    assert total is not None
    if not (hooks := _users(gradient_hooks(parameter)[0])):
        return False
    grad = given = total.clone() if earlier is None else total - earlier  # a hook may keep what it is given
    version = version_of(given)
    for _, hook in hooks:
        if (result := hook(grad)) is not None:
            grad = result
    if changed := version != version_of(grad):
        total.copy_(grad if earlier is None else earlier + grad)
    return changed


def _on_own_part(hook: Hook, parameter: nn.Parameter, given: torch.Tensor) -> Any:
    versions = version_of(parameter.grad), version_of(given)
    result = hook(given)
    if result is not None or versions != (version_of(parameter.grad), version_of(given)):
        _host.current.notice(
            "a hook changes a parameter's gradient, and under no_sync() it sees only this rank's part. If it clips, "
            "the result differs from one process's. Leave out no_sync(), or clip just before the optimizer's step."
        )
    return result


def _users(table: dict[int, Hook]) -> list[tuple[int, Hook]]:
    """With some options DDP has hooks there; and another model that shares the parameter may be holding them."""
    homes = {key: getattr(getattr(hook, "func", hook), "__module__", None) for key, hook in table.items()}
    return [
        (key, table[key]) for key, home in homes.items() if not str(home).startswith(("torch.nn.parallel", __name__))
    ]


def _nothing(_: torch.Tensor) -> None:
    pass


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()

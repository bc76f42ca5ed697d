"""What a rank measures for `--compare`: its time, the samples that it trained on, its losses and its weights."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as global_hooks
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.pytorch import optim
from nbddp._compat.pytorch.compiled import uncompiled
from nbddp._objects.kinds import dtensors
from nbddp._objects.table import Namespace
from nbddp._training import batch_shares, metrics, pytrees


class _Counter:
    """Counts the rows that go into models in a step, and adds them up when the step calls `backward`."""

    def __init__(self) -> None:
        self.samples = self._rows = self._depth = 0

    def enter(self, module: Any, args: Any) -> None:
        self._depth += 1

    def leave(self, module: Any, args: Any, kwargs: Any, output: Any = None) -> None:
        self._depth -= 1
        values = [*args, *(kwargs.values() if isinstance(kwargs, dict) else ())]
        batch = next((tensor for tensor in pytrees.tensors_in(values) if tensor.ndim), None)
        if not self._depth and batch is not None and torch.is_grad_enabled():
            self._rows = self._rows or len(batch)

    def before_backward(self, loss: torch.Tensor) -> None:
        weight = batch_shares.weight_of(batch_shares.in_use())
        if weight > 0:  # or it is the stand-in of a rank that was left without a sample
            self.samples += self._rows
        self._rows = 0
        if loss.numel() == 1:
            metrics.log(**{"@loss": loss.detach() * weight})


@contextlib.contextmanager
def measured(namespace: Namespace, names: Iterable[str]) -> Iterator[None]:
    counter = _Counter()
    with (
        global_hooks.register_module_forward_pre_hook(counter.enter),
        global_hooks.register_module_forward_hook(counter.leave, with_kwargs=True, always_call=True),
        optim.before_backward(counter.before_backward),
    ):
        start = time.perf_counter()
        yield
    _host.current.compare("@seconds", str(time.perf_counter() - start))
    _host.current.compare("@samples", str(counter.samples))
    namespace.set("@weights", _weights({name: namespace.get(name) for name in sorted(names)}))


def _weights(variables: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Under the same names whether or not a model was wrapped."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in variables.items():
        value = uncompiled(value)
        while isinstance(value, DistributedDataParallel):
            value = uncompiled(value.module)
        named = value.named_parameters(name) if isinstance(value, torch.nn.Module) else [(name, value)]
        for path, tensor in named:
            if isinstance(tensor, torch.Tensor) and tensor.is_leaf and tensor.requires_grad and id(tensor) not in found:
                whole = tensor.full_tensor() if dtensors.is_shard(tensor) else tensor  # type: ignore[attr-defined]
                found[id(tensor)] = (path, whole.detach().to("cpu", copy=True))
    return dict(found.values())

"""Gradients for values that all ranks compute together, such as gathered rows and batch statistics.

Each rank runs a collective in its backward pass, so every rank's backward pass must reach the value.

A rank's backward pass is in units of its own mean loss; its weight in the batch is applied only when a gradient
reaches a parameter. A gradient that crosses to another rank is converted on the way, so the two compose exactly.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from nbddp._training.collectives.exchange import group_for


def all_reduce_gradient(common: torch.Tensor, weight: float) -> torch.Tensor:
    """`common`, whose graph leads to this rank's contribution only, now with every rank's gradient behind it."""
    result: torch.Tensor = _AllReduceGradient.apply(common, weight)  # type: ignore[no-untyped-call]
    return result


class _AllReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, common: torch.Tensor, weight: float) -> torch.Tensor:
        ctx.weight = weight
        return common.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        if ctx.weight:
            return _AllReduce.apply(grad * ctx.weight) / ctx.weight, None  # type: ignore[no-untyped-call]
        # Multiplying by zero would let a stand-in's inf or nan through.
        nowhere = torch.zeros((), dtype=torch.bool, device=grad.device)
        return _AllReduce.apply(grad.where(nowhere, 0)).where(nowhere, 0), None  # type: ignore[no-untyped-call]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor) -> torch.Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group_for(total))
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _AllReduce.apply(grad)  # type: ignore[no-untyped-call]

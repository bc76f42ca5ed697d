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

Grads = tuple[torch.Tensor | None, ...]


def all_reduce_gradient(common: torch.Tensor, weight: float) -> torch.Tensor:
    """`common`, whose graph leads to this rank's contribution only, now with every rank's gradient behind it."""
    result: torch.Tensor = _AllReduceGradient.apply(common, weight)  # type: ignore[no-untyped-call]
    return result


def keep_zero_gradients_zero(value: torch.Tensor) -> None:
    """For a value that is not to count. If it is 0 / 0, its graph would turn its zero gradient into nan."""
    seen, pending = set(), [value.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:  # a parameter's node outlives the graph
            seen.add(node)
            node.register_hook(_no_nan_from_zeros)
            pending += [following for following, _ in node.next_functions]


def _no_nan_from_zeros(results: Grads, given: Grads) -> Grads | None:
    """Where other terms of the loss flow through the node too, their nan is real."""
    present = [grad for grad in given if grad is not None]
    if not present or any(g is not None and (g.layout != torch.strided or g.is_nested) for g in (*results, *given)):
        return None
    idle = ~torch.stack([grad.any().to(present[0].device) for grad in present]).any()
    return tuple(g if g is None else g.masked_fill(g.isnan() & idle.to(g.device), 0) for g in results)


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

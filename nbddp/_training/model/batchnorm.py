"""Batch statistics over all ranks, on any device, with uneven batches weighed and stand-ins left out.

The layers are not replaced: they are redirected for the length of a training pass. So the model keeps its classes and
state, comes back to the notebook as it was, and evaluates without any other rank.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbddp._compat.pytorch.autograd import uncompiled, untraced
from nbddp._compat.pytorch.norm_layers import FUSED_BATCH_NORM, fused_batch_norm, is_batch_norm
from nbddp._training import batch_shares, world
from nbddp._training.collectives.differentiable import all_reduce_gradient
from nbddp._training.collectives.exchange import group_for


class Norms:
    """The batch-norm layers of one model that share their statistics."""

    def __init__(self, module: nn.Module, every: bool, twice_differentiable: bool) -> None:
        self._twice = twice_differentiable
        self.redirected: list[tuple[nn.Module, Any]] = []  # each with the `forward` that the instance had, if any
        # One with a group of its own is the user's affair.
        self._all = [m for m in module.modules() if is_batch_norm(m) and not getattr(m, "process_group", None)]
        self._chosen = [layer for layer in self._all if every or isinstance(layer, nn.SyncBatchNorm)]

    def sharing(self, share: batch_shares.Share | None) -> Sequence[nn.Module]:
        """The layers that share their statistics for this batch."""
        if self._all and share and min(share.sizes) <= 1 < len(share.sizes):
            # A rank's single sample would make BatchNorm raise, at the end of an epoch that one process completes.
            return [m for m in self._all if m in self._chosen or not share.even or isinstance(m, nn.BatchNorm1d)]
        return self._chosen

    def redirect(self, share: batch_shares.Share | None, *, together: bool) -> None:
        """Until `restore`, the layers use the statistics of all ranks, or else of this rank alone."""
        if not self._all:
            return
        self.restore()
        if not (layers := self.sharing(share)):
            return
        mode = _SharedStatistics(share, self._twice) if together else None
        for layer in layers:
            if together or isinstance(layer, nn.SyncBatchNorm):
                self.redirected.append((layer, vars(layer).get("forward")))
                forward: Callable[..., Any] = layer.forward
                if type(layer).forward is nn.SyncBatchNorm.forward:  # it would run collectives of its own
                    forward = functools.partial(nn.BatchNorm1d.forward, layer)  # type: ignore[arg-type]  # any size
                vars(layer)["forward"] = functools.partial(_run, mode, forward)

    @untraced
    def restore(self) -> None:
        while self.redirected:
            layer, forward = self.redirected.pop()
            vars(layer).pop("forward", None)
            if forward is not None:
                vars(layer)["forward"] = forward


def with_shared_statistics(batches: Iterable[Any], model: nn.Module) -> Iterator[Any]:
    """A prepared loader's batches. Every batch-norm layer of `model`, prepared or not, sees all of each."""
    norms = Norms(model, every=True, twice_differentiable=False)
    try:
        for batch in batches:
            if share := batch_shares.current():
                share.trained = True  # a stand-in is left out of the statistics
            norms.redirect(share, together=True)
            yield batch
    finally:
        norms.restore()


@uncompiled
def _run(mode: _SharedStatistics | None, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if mode is None:
        return forward(*args, **kwargs)
    with mode:
        return forward(*args, **kwargs)


class _SharedStatistics(TorchFunctionMode):
    """Catches the layer's own call of `F.batch_norm`, which leaves momentum and any fused activation to the layer."""

    def __init__(self, share: batch_shares.Share | None, twice_differentiable: bool) -> None:
        super().__init__()
        self._weight = batch_shares.weight_of(share)
        self._fusable = (share is None or share.even) and not twice_differentiable

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Any:
        if x.is_cuda and self._fusable and FUSED_BATCH_NORM.holds:
            arguments = x, weight, bias, running_mean, running_var, eps, momentum
            return fused_batch_norm().apply(*arguments, dist.group.WORLD, world.world_size())
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        count, mean, variance = self._statistics(wide)
        if running_mean is not None and running_var is not None:
            unbiased = variance.detach() * count / (count - 1).clamp(min=1)
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
        shape = (1, -1) + (1,) * (x.ndim - 2)
        scale = torch.rsqrt(variance + eps)
        result = (wide - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
        return (result if bias is None else result + bias.view(shape)).to(x.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The count, mean and variance of each channel, from one row of them per rank."""
        channels, rank = x.size(1), world.rank()
        count = x.numel() // channels if self._weight else 0
        if count:
            variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        else:  # nothing to add, but this rank's backward pass must meet the others'
            variance = mean = x[:0].sum().expand(channels)
        own = torch.stack([torch.full_like(mean, count), mean, variance])
        rows = [torch.empty_like(own) for _ in range(world.world_size())]
        dist.all_gather(rows, own.detach(), group=group_for(own))
        rows[rank] = own
        table = torch.stack(rows)
        if table.requires_grad:
            table = all_reduce_gradient(table, self._weight)
        counts, means, variances = table.unbind(1)
        total = counts.detach().sum(0)
        fractions = counts.detach() / total
        mean = (fractions * means).sum(0)
        return total, mean, (fractions * (variances + (means - mean).square())).sum(0)

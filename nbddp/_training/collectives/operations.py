"""`gather`, `mean`, `sync` and `first`. Every rank calls them, and gets the same result or the same error."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.collectives import combine, module_checks
from nbddp._training.collectives.differentiable import keep_zero_gradients_zero
from nbddp._training.collectives.exchange import agreed, exchange, group_for, refusing
from nbddp._training.guards.same_file import excused

_inside_first: list[bool] = []  # `per_node` of each block that this rank is in, ahead of the others


def gather(value: Any) -> Any:
    """Combine every rank's `value`, in rank order. Every rank gets the result.

    Tensors, arrays, DataFrames, Hugging Face datasets and lists are concatenated, and may differ in length or be empty.
    Dicts and tuples are gathered item by item. Scalar tensors are stacked. Anything else becomes a list with one item
    per rank. Gradients flow back through a tensor that requires them on every rank.
    """
    values = exchange("nbddp.gather", value)
    share = batch_shares.in_use()
    if share and share.has_stand_in and _in_graph(value):
        _host.current.notice(
            "nbddp.gather collected a batch with fewer samples than there are ranks, so the result holds padding. "
            "Give the DataLoader drop_last=True when the loss compares samples with each other."
        )
    return combine.concatenated(values, combine.Place("nbddp.gather", world.rank(), batch_shares.weight_of(share)))


def mean(value: Any, weight: float | torch.Tensor = 1) -> Any:
    """The mean of `value` over ranks, each counting `weight` times. Every rank gets the result.

    It takes numbers, tensors and arrays, and dicts, tuples and lists of them. The value of a rank with weight 0 is
    ignored, even if it is nan or None. Gradients flow back through a tensor that requires them on every rank.
    """
    share = batch_shares.in_use()

    def offer() -> tuple[Any, float]:
        try:
            count = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
        except (TypeError, ValueError, RuntimeError):
            count = math.nan
        if not 0 <= count < math.inf:
            raise ValueError(f"weight must be one finite number that is not negative, not {weight!r}.")
        stand_in = share is not None and share.local == 0 and _in_graph(value)
        return value, 0.0 if stand_in else count

    values, weights = zip(*agreed("nbddp.mean", offer), strict=True)
    if share and set(weights) != {1} and _in_graph(value):
        share.reweighed = True
    if not any(weights):
        if all(isinstance(each, torch.Tensor) and _in_graph(each) for each in values):
            keep_zero_gradients_zero(value)  # a batch without one token must not end a long run
            return value * 0
        raise ValueError("nbddp.mean: the weight is 0 on every rank, so there is nothing to average.")
    place = combine.Place("nbddp.mean", world.rank(), batch_shares.weight_of(share))
    return combine.averaged(list(values), list(weights), place)


def sync(module: nn.Module, average: bool = False) -> None:
    """Make the parameters and buffers of `module` the same on all ranks, in place.

    They become rank 0's or, with `average=True`, the mean over ranks. Integer buffers always become rank 0's.
    """

    def offer() -> tuple[list[str], bool]:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, not an object of type {type(module).__name__}.")
        if world.world_size() > 1:
            module_checks.require_whole(module)
        return module_checks.layout(module, devices=True), bool(average)

    layouts, averages = zip(*agreed("nbddp.sync", offer), strict=True)
    module_checks.require_alike("nbddp.sync", layouts)
    if len(set(averages)) > 1:
        raise ValueError("nbddp.sync: `average` differs between ranks. Pass the same on all.")
    if world.world_size() > 1:
        for _, tensor in module_checks.named_tensors(module):
            _equalise(tensor.detach(), average)


@contextmanager
def first(per_node: bool = True) -> Iterator[None]:
    """Let each node's first rank run the block before the others do: one downloads, and the rest find the cache.

    With `per_node=False` only rank 0 goes ahead, which suits a file system that the nodes share.
    If the block fails there, the other ranks raise without running it.
    """
    if _inside_first and _inside_first[-1] and not per_node and world.world_size() > world.local_world_size():
        raise NbddpError("nbddp.first(per_node=False) cannot be used inside nbddp.first(). Put it before that block.")
    if world.world_size() == 1 or _inside_first:
        yield
        return
    world.cpu_group()  # creating it takes every rank, so it cannot wait until the block is over
    ahead = (world.local_rank() if per_node else world.rank()) == 0
    if not ahead:
        _meet()
    _inside_first.append(per_node)
    try:
        with refusing("inside `with nbddp.first():` the ranks take turns. Move it out of the block."), excused():
            yield
    except Exception as error:
        if ahead:
            exchange("nbddp.first", f"{type(error).__name__}: {error}")
        raise
    finally:
        _inside_first.pop()
    if ahead:
        _meet()


def _meet() -> None:
    for rank, failure in enumerate(exchange("nbddp.first", "")):
        if failure:
            raise NbddpError(f"nbddp.first: the block failed on rank {rank}, which ran it first, with {failure}")


def _in_graph(value: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in pytrees.tensors_in(value))


def _equalise(tensor: torch.Tensor, average: bool) -> None:
    if tensor.numel() == 0:
        return
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    if average and (tensor.is_floating_point() or tensor.is_complex()):
        # Summing in half precision could overflow.
        wide = torch.promote_types(tensor.dtype, torch.float32)
        common = dense.to(wide, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(common, group=group_for(common))
        common /= world.world_size()
    else:
        common = dense.clone(memory_format=torch.contiguous_format)
        dist.broadcast(common.view(-1).view(torch.uint8), 0, group=group_for(common))
    if tensor.layout != torch.strided:
        tensor.copy_(common.to(tensor.dtype).to_sparse(layout=tensor.layout))
    elif not torch.equal(tensor, common.to(tensor.dtype)):  # an expanded constant cannot be written to
        tensor.copy_(common)

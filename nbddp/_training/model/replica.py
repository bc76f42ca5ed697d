"""What `prepare` makes of a model on a rank: torch's DDP, steered at each forward pass.

DDP's reducer serves ordinary training steps, overlapped with the backward pass. Where it would be wrong or would hang
(higher-order gradients, the model's own methods, thawed parameters, shards), gradients are averaged when the backward
pass ends. A pass without gradients communicates only to share batch statistics, in a loop that every rank runs so.

All that a wrapper adds to DDP's state is the plain dict `_nbddp`, so it can be rebuilt from the model and that dict.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.pytorch import ddp_steps
from nbddp._compat.pytorch.autograd import (
    BACKWARD_PASSES,
    CHECKPOINTS,
    SKIPPED_FRAMES,
    checkpoints_made,
    uncompiled,
    untraced,
)
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.model import gradients
from nbddp._training.model.gradients import Gradients, of_wrapper
from nbddp._training.model.transparent_ddp import TransparentDDP

DDP_OPTIONS = set(inspect.signature(DistributedDataParallel.__init__).parameters) - {"self", "module"}


class Replica(TransparentDDP):
    """A prepared model. `module` is the model itself."""

    _nbddp: dict[str, bool]

    def __init__(self, module: nn.Module, *, higher_order: bool, sync_batchnorm: bool, **options: Any) -> None:
        BACKWARD_PASSES.require()
        _ = SKIPPED_FRAMES.holds  # for its notice
        for wrapper, older in list(of_wrapper.items()):
            if older.module is module:  # it may be waiting for a backward pass that is now this wrapper's
                older.rest(retire=True)
                if older.reducer_waits:
                    older.reducer_waits = False
                    ddp_steps.reset_reducer(wrapper)
        super().__init__(module, **options)
        vars(self)["_nbddp"] = {"higher_order": higher_order, "sync_batchnorm": sync_batchnorm}
        self._nbddp_rewrapped()

    @untraced
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        live, args, kwargs, finish = self._nbddp_begin(args, kwargs)
        outer = ddp_steps.swap_active(self)
        try:
            output = live.module(*args, **kwargs)
        finally:
            ddp_steps.swap_active(outer)
            if live.norms.redirected:
                live.norms.restore()
        if _host.current.guards:
            ddp_steps.report_forward(self, (args, kwargs), output)
        return output if finish is None else finish(output)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        model: nn.Module = copy.deepcopy(self.module, memo)
        if not (dist.is_initialized() and any(parameter.requires_grad for parameter in model.parameters())):
            return model
        # A prepared copy, so that training it is right too. Making it takes no other rank.
        return type(self)(model, **options_of(self), device_ids=self.device_ids, init_sync=False)

    def _nbddp_rewrapped(self) -> None:
        """DDP's state is new: start afresh on it. It uses no collective, and undoes any earlier call."""
        if earlier := of_wrapper.pop(self, None):
            earlier.rest(retire=True)
        CHECKPOINTS.install()
        of_wrapper[self] = Gradients(self, **self._nbddp)

    def _nbddp_changed(self) -> None:
        if live := of_wrapper.get(self):
            live.suspect = True

    def _nbddp_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return _Method(self, method)

    @uncompiled
    def _nbddp_begin(self, args: Any, kwargs: Any) -> tuple[Gradients, Any, Any, Callable[[Any], Any] | None]:
        """The wrapper's live half, the inputs on the device, and what to do with the output."""
        live, inputs = of_wrapper[self], pytrees.tensors_in((args, kwargs) if kwargs else args)
        if not torch.is_grad_enabled() or world.is_alone():
            # Only in a loop that is without gradients as a whole can the other ranks be counted on.
            share = batch_shares.evaluating(inputs)
            together = share is not None and live.module.training and not world.is_alone()
            live.norms.redirect(share if together else None, together=together)
            return live, *ddp_steps.move_inputs(self, args, kwargs), None
        share, sync = batch_shares.training(inputs), self.require_backward_grad_sync
        live.refresh(self)
        # The ranks' shards differ in length, so there a forward pass may not count on the other ranks.
        reduced = live.reducer_fits and not (live.higher_order or batch_shares.in_shard())
        if reduced:
            gradients.require_reduced(self)
            args, kwargs = ddp_steps.pre_forward(self, args, kwargs)
            if sync:
                live.reducer_waits = True
        else:
            args, kwargs = ddp_steps.move_inputs(self, args, kwargs)
        live.aim(share, average=sync and not reduced)
        live.norms.redirect(share, together=True)
        return live, args, kwargs, functools.partial(_finish, self, live, share, inputs, reduced, checkpoints_made())


class IndexableReplica(Replica):
    """A prepared model that is a container, such as nn.Sequential."""

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[Any]:
        yield from self.module

    def __contains__(self, item: Any) -> bool:
        return item in self.module

    def __bool__(self) -> bool:
        return True


class _Method:
    """A method of a prepared model. DDP sees only `forward`, and would leave this one's gradients unaveraged."""

    def __init__(self, wrapper: Replica, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self._wrapper, self._method = wrapper, method

    def __reduce__(self) -> Any:
        return self._method.__reduce__()

    def __repr__(self) -> str:
        return repr(self._method)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        live, inputs = of_wrapper[self._wrapper], pytrees.tensors_in((args, kwargs))
        if not torch.is_grad_enabled() or world.is_alone():
            batch_shares.evaluating(inputs)
            return self._method(*args, **kwargs)
        share = batch_shares.training(inputs) if inputs else batch_shares.in_use()
        sync = self._wrapper.require_backward_grad_sync
        live.refresh(self._wrapper)
        (share_before, average_before), held = live.aimed(), live.held
        live.aim(share, average=sync)
        live.held = True
        live.norms.redirect(share, together=True)
        try:
            output = self._method(*args, **kwargs)
        finally:
            live.held = held
            live.norms.restore()
        followed = live.follow(output, share, sync=sync, reduced=False, chained=True)
        if followed or not inputs or isinstance(output, (torch.Tensor, str, int, float, type(None))):
            # Either its backward pass will be recognised, or it has none. Some other object might hide a graph.
            live.aim(share_before, average=average_before)
        return output


@uncompiled
def _finish(
    wrapper: Replica,
    live: Gradients,
    share: batch_shares.Share | None,
    inputs: list[torch.Tensor],
    reduced: bool,
    checkpoints_before: int,
    output: Any,
) -> Any:
    sync = wrapper.require_backward_grad_sync
    if reduced and sync and checkpoints_made() > checkpoints_before and not live.suits_reducer(wrapper):
        reduced = False
        live.aim(share, average=True)
    if reduced:
        output = ddp_steps.post_forward(wrapper, output)
        if sync:
            ddp_steps.share_buffers(wrapper)
    live.follow(output, share, sync=sync, reduced=reduced, chained=any(t.requires_grad for t in inputs))
    return output


def fits_reducer(wrapper: Replica) -> bool:
    """Whether DDP's reducer still has the model's trainable parameters."""
    live = of_wrapper[wrapper]
    live.suspect = True
    live.refresh(wrapper)
    return live.reducer_fits


def options_of(wrapper: DistributedDataParallel | None) -> dict[str, Any]:
    """The settings that a new wrapper inherits from this one, where they are not the defaults."""
    if wrapper is None:
        return {}
    names = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
    options: dict[str, Any] = {name: True for name in names if getattr(wrapper, name)}
    if not wrapper.broadcast_buffers:
        options["forward_sync_buffers" if "forward_sync_buffers" in DDP_OPTIONS else "broadcast_buffers"] = False
    if wrapper.bucket_bytes_cap != 25 << 20:
        options["bucket_cap_mb"] = wrapper.bucket_bytes_cap / (1 << 20)
    if wrapper.process_group is not dist.group.WORLD:
        options["process_group"] = wrapper.process_group
    return {**options, **vars(wrapper).get("_nbddp", {})}


def rest_all() -> None:
    """The cell is over: no model is in the middle of a pass."""
    for live in list(gradients.everyone):
        live.rest()

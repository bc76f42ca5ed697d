"""What `prepare` makes of a model on a rank: torch's DDP, steered at each forward pass.

DDP's reducer serves ordinary training steps, overlapped with the backward pass. Where it would be wrong or would hang
(higher-order gradients, the model's own methods, thawed parameters, shards), gradients are averaged when the backward
pass ends. A pass without gradients never communicates.

All that a wrapper adds to DDP's state is the plain dict `_nbddp`, so it can be rebuilt from the model and that dict.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.pytorch.autograd import uncompiled, untraced
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.guards import model_guards
from nbddp._training.model import gradients
from nbddp._training.model.gradients import Gradients
from nbddp._training.model.transparent_ddp import Indexable, TransparentDDP

DDP_OPTIONS = set(inspect.signature(DistributedDataParallel.__init__).parameters) - {"self", "module"}

_live: weakref.WeakKeyDictionary[Replica, Gradients] = weakref.WeakKeyDictionary()

_UNREDUCED = (
    "The last backward pass left some of the prepared model's parameters without a gradient, so the ranks did not "
    "average theirs. For a gradient penalty or another use of create_graph=True, prepare the model with "
    "higher_order=True. For a model that skips layers, prepare it with find_unused_parameters=True."
)


class Replica(TransparentDDP):
    """A prepared model. `module` is the model itself."""

    _nbddp: dict[str, bool]

    def __init__(self, module: nn.Module, *, higher_order: bool, sync_batchnorm: bool, **options: Any) -> None:
        for wrapper, older in list(_live.items()):
            if older.module is module:  # it may be waiting for a backward pass that is now this wrapper's
                older.rest(retire=True)
                if older.reducer_waits:
                    older.reducer_waits = False
                    wrapper.reducer._reset_state()
        super().__init__(module, **options)
        vars(self)["_nbddp"] = {"higher_order": higher_order, "sync_batchnorm": sync_batchnorm}
        self._nbddp_rewrapped()

    @untraced
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        live, args, kwargs, finish = self._nbddp_begin(args, kwargs)
        # How torch.compile learns to split its graph at DDP's buckets. DDP's context manager for this is costly.
        outer, DistributedDataParallel._active_ddp_module = DistributedDataParallel._active_ddp_module, self
        try:
            output = live.module(*args, **kwargs)
        finally:
            DistributedDataParallel._active_ddp_module = outer
            if live.norms.redirected:
                live.norms.restore()
        if _host.current.guards:
            model_guards.after_ddp_forward(self, (args, kwargs), output)
        return output if finish is None else finish(output)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        model: nn.Module = copy.deepcopy(self.module, memo)
        if not (dist.is_initialized() and any(parameter.requires_grad for parameter in model.parameters())):
            return model
        # A prepared copy, so that training it is right too. Making it takes no other rank.
        return type(self)(model, **options_of(self), device_ids=self.device_ids, init_sync=False)

    def _nbddp_rewrapped(self) -> None:
        """DDP's state is new: start afresh on it. It uses no collective, and undoes any earlier call."""
        if earlier := _live.pop(self, None):
            earlier.rest(retire=True)
        _live[self] = Gradients(self, **self._nbddp)

    def _nbddp_fits(self) -> bool:
        """Whether DDP's reducer still has the model's trainable parameters."""
        live = _live[self]
        live.suspect = True
        live.refresh(self)
        return live.reducer_fits

    def _nbddp_changed(self) -> None:
        if live := _live.get(self):
            live.suspect = True

    def _nbddp_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return _Method(self, method)

    @uncompiled
    def _nbddp_begin(self, args: Any, kwargs: Any) -> tuple[Gradients, Any, Any, Callable[[Any], Any] | None]:
        """The wrapper's live half, the inputs on the device, and what to do with the output."""
        live, inputs = _live[self], pytrees.tensors_in((args, kwargs) if kwargs else args)
        if not torch.is_grad_enabled() or world.is_alone():
            batch_shares.evaluating(inputs)
            live.norms.redirect(None, together=False)
            return live, *self._nbddp_moved(args, kwargs), None
        share, sync = batch_shares.training(inputs), self.require_backward_grad_sync
        live.refresh(self)
        # The ranks' shards differ in length, so there a forward pass may not count on the other ranks.
        reduced = live.reducer_fits and not (live.higher_order or batch_shares.in_shard())
        if reduced:
            self._nbddp_require_reduced()
            args, kwargs = self._pre_forward(*args, **kwargs)  # type: ignore[no-untyped-call]
            live.reducer_waits |= sync
        else:
            args, kwargs = self._nbddp_moved(args, kwargs)
        live.aim(share, average=sync and not reduced)
        live.norms.redirect(share, together=True)
        return live, args, kwargs, functools.partial(_finish, self, live, share, inputs, reduced)

    def _nbddp_moved(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self.device_ids or not (args or kwargs):
            return args, kwargs
        device = torch.device(self.device_type, self.device_ids[0])
        all_args, all_kwargs = _to_kwargs(args, kwargs, device, self.use_side_stream_for_tensor_copies)
        return all_args[0], all_kwargs[0]

    def _nbddp_require_reduced(self, after_create_graph: bool = False) -> None:
        if after_create_graph and self.static_graph:
            raise RuntimeError(
                "With static_graph=True, DDP gives wrong gradients after a use of create_graph=True, such as a "
                "gradient penalty. Prepare the model with higher_order=True."
            )
        try:
            self.reducer._check_reducer_finalized()
        except RuntimeError as error:
            raise RuntimeError(_UNREDUCED) from error

    def _nbddp_drop_unfinished(self) -> None:
        """The gradients were averaged without the reducer, which may have been waiting for them in vain."""
        try:
            self.reducer._check_reducer_finalized()
        except RuntimeError:
            self.reducer._reset_state()
            _live[self].reducer_waits = False

    def _nbddp_share_buffers(self) -> None:
        """Give every rank rank 0's buffers.

        DDP does so before a forward pass, which leaves the ranks with different running statistics after the last
        one, and makes the next evaluation a collective. After it, the cost is the same and neither happens.
        """
        changing = self.modules_buffers and self.module.training
        if changing and self.broadcast_buffers and not self._nbddp_leaves_buffers_to_ddp():
            self._assign_modules_buffers()  # type: ignore[no-untyped-call]
            # Through `.data`, or autograd would refuse a backward pass that saved one of them.
            self._default_broadcast_coalesced([buffer.data for buffer in self.modules_buffers])  # type: ignore[no-untyped-call]

    def _nbddp_leaves_buffers_to_ddp(self) -> bool:
        return bool(self._join_config.enable) or "buffer_hook" in vars(self)

    def _check_sync_bufs_pre_fwd(self) -> bool:
        return self._nbddp_leaves_buffers_to_ddp() and bool(super()._check_sync_bufs_pre_fwd())  # type: ignore[no-untyped-call]

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """DDP refuses nn.SyncBatchNorm on the CPU. Here those layers are redirected, and work anywhere."""


class IndexableReplica(Indexable, Replica):
    """A prepared model that is a container."""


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
        live, inputs = _live[self._wrapper], pytrees.tensors_in((args, kwargs))
        if not torch.is_grad_enabled() or world.is_alone():
            batch_shares.evaluating(inputs)
            return self._method(*args, **kwargs)
        share = batch_shares.training(inputs) if inputs else batch_shares.in_use()
        sync = self._wrapper.require_backward_grad_sync
        live.refresh(self._wrapper)
        before, held = live.aimed(), live.held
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
            live.aim(before[0], average=before[1])
        return output


@uncompiled
def _finish(
    wrapper: Replica,
    live: Gradients,
    share: batch_shares.Share | None,
    inputs: list[torch.Tensor],
    reduced: bool,
    output: Any,
) -> Any:
    sync = wrapper.require_backward_grad_sync
    if reduced:
        output = wrapper._post_forward(output)  # type: ignore[no-untyped-call]
        if sync:
            wrapper._nbddp_share_buffers()
    live.follow(output, share, sync=sync, reduced=reduced, chained=any(t.requires_grad for t in inputs))
    return output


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

"""The insides of a training step under DDP and DataParallel: steering one, and observing one. Runs on ranks.

The accessors run at every step, so they ask no `Feature`: a `SteerableDDP` cannot be made unless they all work.
They are functions, not methods, because a method's name would hide the model's attribute of that name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.utils
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._compat.pytorch.autograd import uncompiled, untraced
from nbddp._compat.pytorch.modules import TABLES

_DDP = "torch.nn.parallel:DistributedDataParallel"

STEERING = Feature(
    "Steering DDP",
    "torch",
    "nbddp.prepare cannot wrap a model, though DistributedDataParallel still can",
    needs=(
        f"{_DDP}._active_ddp_module",
        f"{_DDP}._apply",
        f"{_DDP}._assign_modules_buffers",
        f"{_DDP}._check_sync_bufs_pre_fwd",
        f"{_DDP}._default_broadcast_coalesced",
        f"{_DDP}._load_from_state_dict",
        f"{_DDP}._passing_sync_batchnorm_handle",
        f"{_DDP}._post_forward",
        f"{_DDP}._pre_forward",
        "torch.distributed:Reducer._check_reducer_finalized",
        "torch.distributed:Reducer._reset_state",
        "torch.distributed.utils:_to_kwargs",
    ),
    probe=lambda: not TABLES.fault and uses_attributes("torch.distributed.algorithms.join:Joinable", "_join_config")(),
)


class SteerableDDP(DistributedDataParallel):
    """DDP with the private methods overridden that a prepared model needs changed."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        STEERING.require()
        super().__init__(module, **options)

    def _nbddp_changed(self) -> None:
        """The model's parameters may have been replaced or converted."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.module._apply(*args, **kwargs)
        self._nbddp_changed()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Reached only as part of a larger module, whose loading is about to descend into `module`."""
        mine = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key[len(prefix) :]}": value for key, value in mine.items()})

    def _check_sync_bufs_pre_fwd(self) -> bool:
        """See `share_buffers`."""
        return _leaves_buffers_to_ddp(self) and bool(super()._check_sync_bufs_pre_fwd())  # type: ignore[no-untyped-call]

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """DDP refuses nn.SyncBatchNorm on the CPU. A prepared model redirects those layers, so they work anywhere."""


@untraced
def model_of(wrapper: DistributedDataParallel) -> nn.Module | None:
    """`wrapper.module`, without `__getattr__`. None until the constructor has set it."""
    modules = wrapper.__dict__.get("_modules")
    return modules.get("module") if modules else None


@uncompiled
def swap_active(wrapper: DistributedDataParallel | None) -> Any:
    """Tell torch.compile at whose buckets to split its graph, and return whose it was. DDP's own way is costly."""
    outer, DistributedDataParallel._active_ddp_module = DistributedDataParallel._active_ddp_module, wrapper
    return outer


def pre_forward(wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """Announce a forward pass to the reducer. Returns the `args` and `kwargs` on the device."""
    return wrapper._pre_forward(*args, **kwargs)


def post_forward(wrapper: DistributedDataParallel, output: Any) -> Any:
    """Have the reducer wait for this output's backward pass."""
    return wrapper._post_forward(output)


def move_inputs(wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """All that `pre_forward` does for a pass that the reducer is not to know of."""
    if not wrapper.device_ids or not (args or kwargs):
        return args, kwargs
    device = torch.device(wrapper.device_type, wrapper.device_ids[0])
    side_stream = wrapper.use_side_stream_for_tensor_copies
    all_args, all_kwargs = torch.distributed.utils._to_kwargs(args, kwargs, device, side_stream)
    return all_args[0], all_kwargs[0]


def unfinished_reduction(wrapper: DistributedDataParallel) -> RuntimeError | None:
    """The reducer's complaint, if a backward pass has given it some gradients and it still waits for others."""
    try:
        wrapper.__dict__["reducer"]._check_reducer_finalized()  # a prepared model's `reducer` is slow to look up
    except RuntimeError as error:
        return error.with_traceback(None)  # which would tie the caller's frames, and their tensors, into a cycle
    return None


def reset_reducer(wrapper: DistributedDataParallel) -> None:
    wrapper.reducer._reset_state()


def share_buffers(wrapper: DistributedDataParallel) -> None:
    """Give every rank rank 0's buffers.

    DDP does so before a forward pass, which leaves the ranks with different running statistics after the last
    one, and makes the next evaluation a collective. After it, the cost is the same and neither happens.
    """
    changing = wrapper.modules_buffers and wrapper.module.training
    if changing and wrapper.broadcast_buffers and not _leaves_buffers_to_ddp(wrapper):
        wrapper._assign_modules_buffers()
        # Through `.data`, or autograd would refuse a backward pass that saved one of them.
        wrapper._default_broadcast_coalesced([buffer.data for buffer in wrapper.modules_buffers])


def _leaves_buffers_to_ddp(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable) or "buffer_hook" in vars(wrapper)


# Patches of a forward pass are made here and not by `Feature.install`, whose wrapper torch.compile would trace.

FORWARD_PASSES = Feature(
    "Observing DDP's forward pass",
    "torch",
    "the guards see only models from nbddp.prepare",
    needs=(f"{_DDP}._run_ddp_forward",),
)
DATA_PARALLEL = Feature(
    "Observing nn.DataParallel",
    "torch",
    "the data_parallel guard is off",
    needs=("torch.nn:DataParallel.__init__", "torch.nn:DataParallel.forward"),
)

_forward_observers: list[Callable[[DistributedDataParallel, Any, Any], None]] = []


def observe_forward(observer: Callable[[DistributedDataParallel, Any, Any], None]) -> None:
    """Call `observer(wrapper, inputs, output)` after each forward pass of a DDP model, outside torch.compile."""
    _forward_observers.append(observer)
    if len(_forward_observers) > 1 or not FORWARD_PASSES.holds:
        return
    run = DistributedDataParallel._run_ddp_forward

    @functools.wraps(run)
    @untraced
    def observed(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        output = run(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        if not torch.compiler.is_compiling():
            report_forward(self, (args, kwargs), output)
        return output

    DistributedDataParallel._run_ddp_forward = observed  # type: ignore[method-assign]


@uncompiled
def report_forward(wrapper: DistributedDataParallel, inputs: Any, output: Any) -> None:
    for observer in _forward_observers:
        observer(wrapper, inputs, output)


def observe_data_parallel(made: Callable[[Any], None], called: Callable[[Any], None]) -> None:
    """Each is given the wrapper: one after it is made, and one before each of its forward passes."""
    if not DATA_PARALLEL.holds:
        return
    construct, forward = nn.DataParallel.__init__, nn.DataParallel.forward

    @functools.wraps(construct)
    def observed_init(self: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        made(self)

    @functools.wraps(forward)
    @untraced
    def observed_forward(self: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            called(self)
        return forward(self, *args, **kwargs)

    nn.DataParallel.__init__ = observed_init  # type: ignore[method-assign]
    nn.DataParallel.forward = observed_forward  # type: ignore[method-assign]

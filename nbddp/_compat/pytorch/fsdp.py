"""What FSDP and tensor parallelism keep inside a model. Runs in every process, and imports neither for a look."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes

_MANAGED, _DISTRIBUTED = "_is_fsdp_managed_module", "_distribute_module_applied"
_MARKS = (_MANAGED, _DISTRIBUTED, "_fsdp_use_orig_params")
_HOME = "torch.distributed.fsdp._fully_shard"
_STATE_PROBES = (
    uses_attributes(f"{_HOME}._fsdp_state:FSDPState", "_state_ctx", "_comm_ctx", "_training_state"),
    uses_attributes(f"{_HOME}._fsdp_state:FSDPState", "_modules_to_run_forward", "post_backward_final_callback_queued"),
    uses_attributes(f"{_HOME}._fsdp_state:FSDPStateContext", "iter_forward_root"),
    uses_attributes(f"{_HOME}._fsdp_param_group:FSDPParamGroup", "fsdp_params", "_training_state", "_sharded_state"),
    uses_attributes(f"{_HOME}._fsdp_param:FSDPParam", "sharded_param"),
)

STATE = Feature(
    "Tidying a sharded model between cells",
    "torch",
    "one that is stopped in mid-step needs `%ddp restart`, and parameters newer than its sharding go unnoticed",
    needs=[
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        f"{_HOME}._fsdp_param_group:FSDPParamGroup.reshard",
        f"{_HOME}._fsdp_param:FSDPParam.to_sharded",
    ],
    probe=lambda: all(probe() for probe in _STATE_PROBES),
)
_LOCAL_PARTS = Feature(
    "Reading a DTensor's own part",
    "torch",
    "a sharded model stays on the ranks",
    needs=["torch.distributed.tensor:DTensor._local_tensor"],
)


def local_part(dtensor: Any) -> Any:
    """The very tensor that holds this rank's part. The public `to_local` may give a view of it."""
    _LOCAL_PARTS.require()
    return dtensor._local_tensor


def is_fully_sharded(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_managed(module: Any) -> bool:
    """Whether FSDP holds its parameters, for itself or for a module around it."""
    return _MANAGED in vars(module)


def is_flattened(tensor: Any) -> bool:
    """Whether it is the flat parameter of a FullyShardedDataParallel, or a view of one."""
    return bool(getattr(tensor, "_fsdp_flattened", False)) or hasattr(tensor, "_fqns")


def is_mark(attribute: str) -> bool:
    """Whether sharding leaves an attribute of this name on modules."""
    return attribute in _MARKS or attribute.startswith("__composable_api_")


def forget_distribution(module: Any) -> None:
    """Let tensor parallelism be applied to it again."""
    vars(module).pop(_DISTRIBUTED, None)


def sharded_parameters(module: Any) -> list[Any]:
    """Those that `fully_shard` took when it was called on this very module. Ask `STATE` first."""
    return [parameter.sharded_param for group in _groups(module._get_fsdp_state()) for parameter in group.fsdp_params]


def settle(modules: Sequence[Any]) -> None:
    """Leave every module with its shards as its parameters, and with no step half done."""
    if modules and not STATE.holds:
        for module in modules:
            module.reshard()
        return
    states = [module._get_fsdp_state() for module in modules]
    unfinished = {id(state._state_ctx) for state in states if _in_a_step(state)}
    for state in states:
        if id(state._state_ctx) in unfinished:
            _abandon_step(state)
        for group in _groups(state):
            group.reshard()


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _in_a_step(state: Any) -> bool:
    context = state._state_ctx
    busy = any(part._training_state.name != "IDLE" for part in (state, *_groups(state)))
    return busy or context.post_backward_final_callback_queued or context.iter_forward_root is not None


def _abandon_step(state: Any) -> None:
    """torch's own `reset_iter_state` is new, and waits for collectives that may have been aborted."""
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    _forget(state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states", "post_forward_order")
    for group in _groups(state):
        group._training_state = idle
        _forget(group, "_all_gather_result", "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices")
        _forget(group, "_post_reduce_event", "_reshard_after_forward_event")
        for parameter in group.fsdp_params:  # what the backward pass had computed and not yet reduced
            _forget(parameter, "unsharded_accumulated_grad")
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            parameter.to_sharded()  # the stop may have come half-way through unsharding the group
        group._sharded_state = type(group._sharded_state).SHARDED


def _forget(owner: Any, *names: str) -> None:
    for name in names:
        if isinstance(value := getattr(owner, name, None), list):
            value.clear()
        elif value is not None:
            setattr(owner, name, None)

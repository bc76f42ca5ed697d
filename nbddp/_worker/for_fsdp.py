"""Fits FSDP2 to a rank: a cell that shards a model can be run again, and one that was stopped can be continued."""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._state.kinds import attachments, sharded
from nbddp._worker import accelerator
from nbddp._worker.imports import when_imported
from nbddp._worker.patching import around

_PACKAGE = "torch.distributed.fsdp"


def install() -> None:
    when_imported(_PACKAGE, _adapt)


def _adapt(package: Any) -> None:
    original = package.fully_shard
    around(package, "fully_shard", _fully_shard)
    # The notebook's `fully_shard` travels by the name of its home, and libraries may have imported it already.
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.distributed", "transformers.", "accelerate.")) and module is not None:  # noqa: SIM102
            if vars(module).get("fully_shard") is original:
                module.fully_shard = package.fully_shard  # type: ignore[attr-defined]
    around(package.FullyShardedDataParallel, "__init__", _warn_of_fsdp1)


def _warn_of_fsdp1(original: Any, *args: Any, **kwargs: Any) -> None:
    _host.current.notice(
        "FullyShardedDataParallel flattens a model's parameters, so the notebook gets rank 0's fragments of them and "
        "not the whole model. Use torch.distributed.fsdp.fully_shard, or take a full state dict inside the cell."
    )
    original(*args, **kwargs)


def _fully_shard(original: Any, module: Any, **options: Any) -> Any:
    modules = [module] if isinstance(module, torch.nn.Module) else list(module)
    recipe = sharded.recipe_for(modules, options)
    if modules and all(sharded.is_fully_sharded(member) for member in modules):
        if any(sharded.recipes.get(member, recipe) != recipe for member in modules):
            _host.current.notice(
                "fully_shard was given other options for a model that is sharded already, and it keeps its first ones. "
                "To change them, take an unsharded copy in a plain cell: model = copy.deepcopy(model)."
            )
        return module
    if options.get("mesh") is None and not accelerator.on_gpu():  # torch would take a GPU if the machine has one
        options["mesh"] = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (part for member in modules for part in member.modules()):
        if not sharded.is_fully_sharded(part) and "_is_fsdp_managed_module" not in vars(part):
            # FSDP adds its hooks to these tables, and the notebook shares those that were not empty.
            shared = [name for name in attachments.HOOK_TABLES if vars(part).get(name)]
            vars(part).update({name: OrderedDict(vars(part)[name]) for name in shared})
    result = original(module, **options)
    sharded.recipes.update(dict.fromkeys(modules, recipe))
    return result


def end_cell() -> None:
    """Leave every module with its shards as its parameters, and with no step half done."""
    states = [module._get_fsdp_state() for module in list(sharded.recipes) if sharded.is_fully_sharded(module)]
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

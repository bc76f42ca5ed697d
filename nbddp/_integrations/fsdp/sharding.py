"""Fits FSDP2 and tensor parallelism to a rank: a cell that shards a model can be run again, or stopped and resumed."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import around, everywhere
from nbddp._compat.pytorch import cuda
from nbddp._integrations.fsdp import resharding
from nbddp._objects.kinds import attachments, dtensors

#: The modules that tensor parallelism has been applied to, and whether an earlier cell did it.
_distributed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
#: For each sharded module, the names of the parameters that the user has been told FSDP knows nothing of.
_strays: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def install() -> None:
    when_imported("torch.distributed.fsdp", _adapt)
    when_imported("torch.distributed.tensor", lambda package: everywhere(package, "distribute_module", _distribute))


def _adapt(package: Any) -> None:
    everywhere(package, "fully_shard", _fully_shard)
    around(package.FullyShardedDataParallel, "__init__", _warn_of_fsdp1)


def _distribute(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """What an earlier cell distributed is made whole first, so that this cell's plan is the one in force."""
    if _distributed.get(module):
        if "_is_fsdp_managed_module" in vars(module):  # FSDP has sharded it further, and holds its parameters
            return module
        vars(module).pop("_distribute_module_applied", None)
        for table in ("_forward_pre_hooks", "_forward_hooks"):
            for key in attachments.own_hooks(vars(module), table):
                del vars(module)[table][key]
        for part in module.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                if dtensors.is_shard(parameter):
                    setattr(part, name, torch.nn.Parameter(parameter.detach().full_tensor(), parameter.requires_grad))
    _unshare_hooks([module])
    result = original(module, *args, **kwargs)
    _distributed[module] = False
    return result


def _unshare_hooks(modules: list[Any]) -> None:
    """Sharding adds hooks to these tables, and the notebook shares those that were not empty."""
    for part in (part for module in modules for part in module.modules()):
        if "_is_fsdp_managed_module" not in vars(part):
            shared = [name for name in attachments.HOOK_TABLES if vars(part).get(name)]
            vars(part).update({name: OrderedDict(vars(part)[name]) for name in shared})


def _warn_of_fsdp1(original: Any, *args: Any, **kwargs: Any) -> None:
    _host.current.notice(
        "FullyShardedDataParallel flattens a model's parameters, so the notebook gets rank 0's fragments of them and "
        "not the whole model. Use torch.distributed.fsdp.fully_shard, or take a full state dict inside the cell."
    )
    original(*args, **kwargs)


def _fully_shard(original: Any, module: Any, **options: Any) -> Any:
    modules: list[Any] = [module] if isinstance(module, torch.nn.Module) else list(module)
    recipe = resharding.recipe_for(modules, options)
    if modules and all(resharding.is_fully_sharded(member) for member in modules):
        if any(resharding.recipes.get(member, recipe) != recipe for member in modules):
            _host.current.notice(
                "fully_shard was given other options for a model that is sharded already, and it keeps its first ones. "
                "To change them, take an unsharded copy in a plain cell: model = copy.deepcopy(model)."
            )
        return module
    if options.get("mesh") is None and not cuda.on_gpu():  # torch would take a GPU if the machine has one
        options["mesh"] = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    _unshare_hooks(modules)
    result = original(module, **options)
    resharding.recipes.update(dict.fromkeys(modules, recipe))
    if dist.get_backend() == "gloo":  # asked for a mean, gloo's reduce-scatter in torch 2.8 silently gives the sum
        for member in filter(resharding.is_fully_sharded, modules):
            member.set_force_sum_reduction_for_comms(True)
    return result


def begin_cell() -> None:
    _distributed.update(dict.fromkeys(_distributed, True))
    modules = [module for module in list(resharding.recipes) if resharding.is_fully_sharded(module)]
    managed = {
        id(p.sharded_param) for m in modules for group in _groups(m._get_fsdp_state()) for p in group.fsdp_params
    }
    for module in modules:
        ignored = dict(resharding.recipes[module].options).get("ignored_params", ())
        managed.update(id(p) for name, p in module.named_parameters() if name in ignored)
    for module in modules:
        strays = {name for name, p in module.named_parameters() if id(p) not in managed}
        if new := sorted(strays - _strays.get(module, set())):
            _host.current.notice(
                f"a sharded model has parameters that are newer than its sharding, such as {new[0]}. FSDP would ignore "
                "them, or leave each rank to train them alone. `%ddp restart` shards the model afresh."
            )
        _strays[module] = strays


def end_cell() -> None:
    """Leave every module with its shards as its parameters, and with no step half done."""
    states = [module._get_fsdp_state() for module in list(resharding.recipes) if resharding.is_fully_sharded(module)]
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

"""Fits FSDP2 and tensor parallelism to a rank: a cell that shards a model can be run again, or stopped and resumed."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._compat.features import Feature
from nbddp._compat.pytorch import cuda, fsdp
from nbddp._compat.pytorch.modules import FORWARD_HOOK_TABLES, hook_tables
from nbddp._integrations.framework import Framework, everywhere_on_import, install_on_import
from nbddp._integrations.fsdp import resharding
from nbddp._objects.kinds import attachments, dtensors

#: The modules that tensor parallelism has been applied to, and whether an earlier cell did it.
_distributed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
#: For each sharded module, the names of the parameters that the user has been told FSDP knows nothing of.
_strays: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def _load() -> None:
    everywhere_on_import(_FULLY_SHARD, _fully_shard)
    everywhere_on_import(_DISTRIBUTE, _distribute)
    install_on_import("torch.distributed.fsdp", _FSDP1)


def _distribute(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """What an earlier cell distributed is made whole first, so that this cell's plan is the one in force."""
    if _distributed.get(module):
        if fsdp.is_managed(module):  # FSDP has sharded it further, and holds its parameters
            return module
        fsdp.forget_distribution(module)
        for table in FORWARD_HOOK_TABLES:
            for key in attachments.frameworks_hooks(vars(module), table):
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
        if not fsdp.is_managed(part):
            shared = [name for name in hook_tables() if vars(part).get(name)]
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
    if modules and all(fsdp.is_fully_sharded(member) for member in modules):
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
        for member in filter(fsdp.is_fully_sharded, modules):
            member.set_force_sum_reduction_for_comms(True)
    return result


def _begin_cell() -> None:
    _distributed.update(dict.fromkeys(_distributed, True))
    modules = _sharded_modules()
    if modules and fsdp.STATE.holds:
        _tell_of_strays(modules)


def _tell_of_strays(modules: list[Any]) -> None:
    managed = {id(parameter) for module in modules for parameter in fsdp.sharded_parameters(module)}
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


def _sharded_modules() -> list[Any]:
    return list(filter(fsdp.is_fully_sharded, list(resharding.recipes)))


_FULLY_SHARD = Feature(
    "Keeping track of fully_shard",
    "torch",
    "a model cannot be sharded twice, and new ranks get it whole and would each train it alone",
    needs=["torch.distributed.fsdp:fully_shard"],
)
_DISTRIBUTE = Feature(
    "Applying tensor parallelism again",
    "torch",
    "a cell that applies it needs `%ddp restart` before it runs again",
    needs=["torch.distributed.tensor:distribute_module"],
)
_FSDP1 = Feature(
    "Warning of FullyShardedDataParallel",
    "torch",
    "a model wrapped in it comes back as rank 0's fragments, with no notice",
    patches={"torch.distributed.fsdp:FullyShardedDataParallel.__init__": _warn_of_fsdp1},
)

FRAMEWORK = Framework(
    attachments=[resharding.Sharding()],
    load=_load,
    begin_cell=_begin_cell,
    end_cell=lambda: fsdp.settle(_sharded_modules()),
)

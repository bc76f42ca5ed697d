"""Finds, for a rank's report, what DDP keeps equal on all ranks, so that the kernel may take one rank's for another's.

Nothing is named that could differ: no shard, nothing that DDP ignores, nothing wrapped for a subgroup.
"""

from __future__ import annotations

import os

import torch

from nbddp._compat.pytorch import modules, wrappers
from nbddp._objects.kinds import dtensors
from nbddp._objects.scan import Scan
from nbddp._objects.table import Table
from nbddp._protocol.records import Trait


def replicated(table: Table, scan: Scan) -> list[int]:
    """The keys of those tensors, with the optimizers and schedulers over them."""
    equal = _of_modules(table)
    if not equal:
        return []
    trainable = [scan.objects[key] for key, record in scan.records.items() if record.traits & Trait.TRAINABLE]
    optimizers = [obj for obj in trainable if isinstance(obj, torch.optim.Optimizer)]
    shares = _shares(table) if optimizers else set()
    for obj in optimizers:
        if id(obj) not in shares and all(id(p) in equal for group in obj.param_groups for p in group["params"]):
            equal.add(id(obj))
    for obj in trainable:
        if isinstance(obj, torch.optim.lr_scheduler.LRScheduler) and id(vars(obj).get("optimizer")) in equal:
            equal.add(id(obj))
    return sorted(key for key in map(table.keys.get, equal) if key in scan.records and key is not None)


def _shares(table: Table) -> set[int]:
    """By id. ZeRO's optimizer keeps this rank's share of the state in an ordinary one."""
    known = (entry.obj for entry in table.entries.values() if entry.record and entry.record.traits & Trait.SIZED)
    return {id(part) for obj in known if isinstance(obj, torch.optim.Optimizer) for part in (obj, *vars(obj).values())}


def _of_modules(table: Table) -> set[int]:
    """By id."""
    world_size = int(os.environ["WORLD_SIZE"])  # an aborted NCCL group is gone from torch.distributed altogether
    live = wrappers.live_wrappers()
    on_subgroups = {id(wrapper.module) for wrapper in live if wrapper.process_group.size() != world_size}
    equal: set[int] = set()
    for module in (*(wrapper.module for wrapper in live if id(wrapper) in table.keys), *wrappers.wrapped_lately):
        if id(module) not in on_subgroups:
            ignored = modules.ignored_by_ddp(module)
            named = (*module.named_parameters(), *module.named_buffers())
            equal.update(id(t) for name, t in named if name not in ignored and not dtensors.is_shard(t))
        # Moving a module gives it new buffers, so which tensors it has is part of what the ranks agree on.
        for part in module.modules():
            for own in (modules.own_parameters(part), modules.own_buffers(part)):
                if own and all(t is None or id(t) in equal for t in own.values()):
                    equal.add(id(own))
    return equal

"""Modules under FSDP2. Both sides remember how each was sharded, so that new ranks can shard the whole one again.

Runs wherever modules are scanned or patched. The parameters keep their keys through that, so the notebook's model and
its optimizers go on being the same objects.
"""

from __future__ import annotations

import logging
import types
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._compat.pytorch.fsdp import is_fully_sharded, is_mark
from nbddp._objects.buffers import devices
from nbddp._objects.kinds import dtensors
from nbddp._objects.kinds.attachments import Attachment, home_of
from nbddp._objects.kinds.base import Patching
from nbddp._objects.relink import relink
from nbddp._objects.table import Entry, Table
from nbddp._protocol.records import Trait

_log = logging.getLogger(__name__)

#: The attribute as which a module's recipe travels.
_RECIPE = "_nbddp_sharding"
_HOMES = ("torch.distributed.fsdp", "torch.distributed.tensor")


class Recipe(NamedTuple):
    """The arguments of `fully_shard`, as plain values."""

    #: The ranks of the mesh in order, its shape and the names of its dimensions; None if it is a row of all ranks.
    mesh: tuple[Any, ...] | None
    #: Each a name and a value; a policy's value is its class and fields.
    options: tuple[tuple[str, Any], ...]
    #: Why it cannot be done again, if it cannot.
    obstacle: str = ""


recipes: weakref.WeakKeyDictionary[Any, Recipe] = weakref.WeakKeyDictionary()
_POLICIES = ("mp_policy", "offload_policy")


class Sharding(Attachment):
    """A sharded module travels as the plain one, with its recipe."""

    def plain_class(self, module: Any) -> type | None:
        return type(module).__bases__[-1] if is_fully_sharded(module) else None

    def owns_hook(self, hook: Any) -> bool:
        return home_of(hook).startswith(_HOMES)

    def detach(self, module: Any, attributes: dict[str, Any]) -> None:
        for name, value in list(attributes.items()):
            # `register_fsdp_forward_method` puts a method of its own in place of one such as `generate`.
            if is_mark(name) or (type(value) is types.MethodType and self.owns_hook(value)):
                del attributes[name]
        if recipe := _recipe_of(module):
            attributes[_RECIPE] = tuple(recipe)

    def attach(self, module: Any, attributes: dict[str, Any]) -> None:
        if recipe := attributes.pop(_RECIPE, None):
            recipes[module] = Recipe(*recipe)
        elif _awaits_sharding(module):
            del recipes[module]

    def traits(self, module: Any) -> int:
        return Trait.SHARDED if _recipe_of(module) or is_fully_sharded(module) else 0

    def module_filled(self, module: Any, before: dict[str, Any], patch: Patching) -> None:
        if not patch.table.in_notebook and _awaits_sharding(module):
            patch.at_end(lambda: _restore(patch, module), last=True)

    def optimizer_filled(self, optimizer: Any, patch: Patching) -> None:
        if not patch.table.in_notebook and dtensors.may_exist():
            patch.at_end(lambda: _shard_optimizer_states(patch.table), last=True)


def _recipe_of(module: Any) -> Recipe | None:
    return recipes.get(module) if recipes and isinstance(module, Hashable) else None


def _awaits_sharding(module: Any) -> bool:
    return _recipe_of(module) is not None and not is_fully_sharded(module)


def recipe_for(modules: list[Any], given: dict[str, Any]) -> Recipe:
    options = {name: value for name, value in sorted(given.items()) if value is not None}
    mesh, layout, obstacle = options.pop("mesh", None), None, ""
    if mesh is not None and mesh.size() != dist.get_world_size():
        obstacle = "its mesh had only some of the ranks"
    elif mesh is not None and mesh.ndim > 1:
        layout = (tuple(mesh.mesh.flatten().tolist()), tuple(mesh.shape), mesh.mesh_dim_names)
    if ignored := options.pop("ignored_params", None):
        options["ignored_params"] = tuple(name for name, p in modules[0].named_parameters() if p in ignored)
    options.pop("shard_placement_fn", None)  # which dimension is split changes no result
    if options.pop("dp_mesh_dims", None):
        obstacle = "it was sharded with dp_mesh_dims"
    for name in options.keys() & _POLICIES:
        options[name] = (type(options[name]), tuple(vars(options[name]).items()))
    return Recipe(layout, tuple(options.items()), obstacle)


def _restore(patch: Patching, first: Any) -> None:
    """On a rank, at the end of a patch: shard `first` and all else that has come whole but was sharded before."""
    if not _awaits_sharding(first):  # an earlier module's turn has seen to it
        return
    waiting = [module for module in recipes if not is_fully_sharded(module)]
    _log.debug("sharding %d modules again", len(waiting))
    meshes: dict[Any, Any] = {}
    swaps: list[tuple[Any, Any]] = []
    # A module's parts go first, and they have fewer parts than it has.
    for module in sorted(waiting, key=lambda module: len(list(module.modules()))):
        before = dict(module.named_parameters())
        try:
            _shard(module, recipes[module], meshes)
        except Exception as error:  # the patch cannot be undone by now
            _log.debug("cannot shard a %s again", type(module).__name__, exc_info=True)
            del recipes[module]
            _host.current.notice(
                f"`{patch.name_of(patch.table.keys.get(id(module), 0))}` could not be sharded again on the new ranks "
                f"({error}). Each has the whole of it and would train it alone: call fully_shard on it again."
            )
        swaps += [(before[name], p) for name, p in module.named_parameters() if p is not before[name]]
    for whole, part in list(swaps):
        if whole.grad is not None:
            part.grad = dtensors.part_of(part, whole.grad)
            swaps.append((whole.grad, part.grad))
    _swap(swaps, patch.table)
    _shard_optimizer_states(patch.table)


def _shard(module: Any, recipe: Recipe, meshes: dict[Any, Any]) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    if recipe.obstacle:
        raise RuntimeError(recipe.obstacle)
    size, options = dist.get_world_size(), dict(recipe.options)
    resized = recipe.mesh is not None and len(recipe.mesh[0]) != size
    layout = (tuple(range(size)), (size,), None) if recipe.mesh is None or resized else recipe.mesh
    if layout not in meshes:
        ranks = torch.tensor(layout[0], device="cpu").view(layout[1])
        meshes[layout] = DeviceMesh(torch.device(devices.own()).type, ranks, mesh_dim_names=layout[2])
    for name in options.keys() & _POLICIES:
        options[name] = options[name][0](**dict(options[name][1]))
    if "ignored_params" in options:
        options["ignored_params"] = {module.get_parameter(name) for name in options["ignored_params"]}
    count = options.get("reshard_after_forward")
    if type(count) is int and (count > size or size % count):  # a number of ranks, which must divide the pool's
        options["reshard_after_forward"] = True
    fully_shard(module, mesh=meshes[layout], **options)
    recipes[module] = recipe


def _shard_optimizer_states(table: Table) -> None:
    """On a rank: the state that an optimizer has for a sharded parameter is sharded like it."""
    optimizers = [e.obj for e in table.entries.values() if issubclass(type(e.obj), torch.optim.Optimizer)]
    swaps = {
        id(value): (value, dtensors.part_of(parameter, value))
        for optimizer in optimizers
        for parameter, state in vars(optimizer).get("state", {}).items()
        if dtensors.is_shard(parameter) and parameter.ndim  # or a step count would pass for its like
        for value in state.values()
        if isinstance(value, torch.Tensor) and not dtensors.is_shard(value) and value.shape == parameter.shape
    }
    _swap(list(swaps.values()), table)


def _swap(swaps: list[tuple[Any, Any]], table: Table) -> None:
    if not swaps:
        return
    for whole, part in swaps:
        if key := table.keys.get(id(whole)):
            table.put(key, Entry(part, table.entries[key].record))
    relink(swaps, table)

"""What frameworks hang on a module to train it on a rank. It stays there: the notebook gets the module without it."""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

import torch

HOOK_TABLES = frozenset(name for name, value in vars(torch.nn.Module()).items() if isinstance(value, OrderedDict))
HOOK_TABLES -= {"_parameters", "_buffers", "_modules"}
#: Tables of flags, each with the table of the hooks that it describes.
_FLAGS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}
_MARKS = frozenset(
    {"_is_fsdp_managed_module", "_fsdp_use_orig_params", "_is_accelerate_prepared", "_distribute_module_applied"}
)
#: An attribute that tells a LightningModule.
_OF_LIGHTNING = "_current_fx_name"
_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor")


def _home(function: Any) -> str:
    """The module whose code it runs, which `functools.wraps` does not disguise."""
    for link in ("hook", "func", "__func__"):
        if link != "hook" or type(function).__name__ == "_WrappedHook":
            function = getattr(function, link, function)
    return str(function.__globals__.get("__name__")) if type(function) is types.FunctionType else ""


def own_hooks(state: dict[str, Any], table: str) -> dict[int, Any]:
    hooks = state.get(_FLAGS.get(table, table), {})
    return {key: value for key, value in state.get(table, {}).items() if _home(hooks.get(key)).startswith(_SHARDING)}


def _is_sharded_method(value: Any) -> bool:
    """What `register_fsdp_forward_method` puts in place of a method such as `generate`."""
    return type(value) is types.MethodType and _home(value).startswith(_SHARDING)


def without(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they travel. Empty hook tables are left out: they would be most of a model's cost."""
    kept = {}
    for name, value in state.items():
        if name in HOOK_TABLES:
            if value and (own := own_hooks(state, name)):
                value = OrderedDict(item for item in value.items() if item[0] not in own)
            if not value:
                continue
        elif name in _MARKS or name.startswith("__composable_api_") or _is_sharded_method(value):
            continue
        kept[name] = value
    if _OF_LIGHTNING in kept:
        for name in ("_fabric", "_trainer", "_metric_attributes"):
            kept.pop(name, None)
    if "_original_forward" in kept and _home(kept.get("forward")).startswith("accelerate."):  # mixed precision
        restore_forward(kept)
    return kept


def restore_forward(state: dict[str, Any]) -> None:
    """Undo Accelerate's mixed precision in a module's attributes."""
    original = state["forward"] = state.pop("_original_forward")
    if type(original) is types.MethodType and original.__func__ is getattr(type(original.__self__), "forward", None):
        del state["forward"]


def with_own(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that came from the other side, with those that `without` left out and a module must have."""
    present = vars(module)
    merged = {name: present.get(name, OrderedDict()) for name in sorted(HOOK_TABLES)} | state
    if _OF_LIGHTNING in state:
        merged |= {name: present.get(name) for name in ("_fabric", "_trainer")}
        merged["_metric_attributes"] = None  # a cache by id(), which Lightning fills again
    return merged


def own_hooks_among(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The hook tables that a module needs to keep this side's hooks, now that it has been given the other side's."""
    found = {table: own for table in before if now[table] is not before[table] and (own := own_hooks(before, table))}
    return {table: OrderedDict(own | now[table]) for table, own in found.items()}

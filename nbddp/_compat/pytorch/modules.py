"""The tables in which an `nn.Module` keeps its parameters, buffers, children and hooks. Runs in every process.

The accessors give the live tables, with their `None` entries, and run no method of the module: it may be half made.
Importing this does not import torch.
"""

from __future__ import annotations

import functools
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from nbddp._compat.features import Feature

_REGISTERED = {"_parameters", "_buffers", "_modules"}
_STEP_THROUGH_A_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
#: Tables of flags, each with the table of the hooks that it describes.
_FLAGS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
#: Where `module.compile()` keeps the compiled call, which the stock `__getstate__` leaves out.
COMPILED_CALL = "_compiled_call_impl"


def _of_an_empty_module() -> dict[str, Any]:
    import torch

    return vars(torch.nn.Module())


TABLES = Feature(
    "Looking inside modules",
    "torch",
    "a model's new tensors may be left on another device than the rest of it",
    probe=lambda: _REGISTERED.issubset(_of_an_empty_module()),
)
HOOKS = Feature(
    "Telling a module's hooks apart",
    "torch",
    "the hooks that shard a model travel with it, and it may not run in the notebook",
    probe=lambda: {*_FLAGS, *FORWARD_HOOK_TABLES}.issubset(_of_an_empty_module()),
)


def _table(module: Any, name: str) -> dict[str, Any]:
    return vars(module).get(name, {}) if TABLES.holds else {}


def own_parameters(module: Any) -> dict[str, Any]:
    return _table(module, "_parameters")


def own_buffers(module: Any) -> dict[str, Any]:
    return _table(module, "_buffers")


def own_children(module: Any) -> dict[str, Any]:
    return _table(module, "_modules")


def looks_like_a_module(obj: Any) -> bool:
    return hasattr(obj, "_modules")


def ignored_by_ddp(module: Any) -> set[str]:
    """The names of the parameters and buffers that DDP has been told to leave to each rank."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def as_written(path: str) -> str:
    """A path through modules as the user would write it: `net.body[0].weight`."""
    return _STEP_THROUGH_A_TABLE.sub(lambda step: f"[{step[1]}]" if step[1].isdigit() else f".{step[1]}", path)


@functools.cache
def hook_tables() -> frozenset[str]:
    """The attributes in which every module keeps hooks, or flags about them, by the id of their handles."""
    ordered = {name for name, value in _of_an_empty_module().items() if isinstance(value, OrderedDict)}
    return frozenset(ordered - _REGISTERED)


def hooks_behind(attributes: Mapping[str, Any], table: str) -> dict[int, Any]:
    """For each entry of a hook table among a module's attributes: the function that the entry is about."""
    hooks = attributes.get(_FLAGS.get(table, table), {}) if HOOKS.holds else {}
    found: dict[int, Any] = {key: hooks.get(key) for key in attributes.get(table, ())}
    return {key: hook.hook if type(hook).__name__ == "_WrappedHook" else hook for key, hook in found.items()}

"""The attributes of a TorchScript module, which live in C++. Runs in every process that has torch."""

from __future__ import annotations

from typing import Any

import torch

from nbddp._compat.features import Feature

_ATTRIBUTES = Feature(
    "Copying a TorchScript module",
    "torch",
    "one stays where it was made",
    needs=["torch._C:_jit_debug_module_iterators", "torch._C:ScriptModule.getattr", "torch._C:ScriptModule.setattr"],
)


def attributes(module: Any) -> dict[str, Any]:
    """By dotted path, at every depth: parameters, buffers, flags and all else but the submodules themselves."""
    _ATTRIBUTES.require()
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {path: value for path, value in found if not isinstance(value, torch._C.ScriptModule)}


def set_attribute(module: Any, path: str, value: Any) -> None:
    owner, (*between, name) = module._c, path.split(".")
    for part in between:
        owner = owner.getattr(part)
    owner.setattr(name, value)

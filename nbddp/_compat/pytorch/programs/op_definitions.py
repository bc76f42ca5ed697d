"""What `torch.library.custom_op` has registered for an operator. Runs in every process that has torch."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes

_CLASS = "torch.library:CustomOpDef"
_FIELDS = ("_namespace", "_name", "_schema", "_init_fn", "_tags")
_RULES = ("_backend_fns", "_abstract_fn", "_backward_fn", "_setup_context_fn", "_torch_dispatch_fns", "_vmap_fn")
_DEFINITIONS = Feature(
    "Copying a custom op",
    "torch",
    "one must be defined in a module, or in the cell that uses it",
    probe=uses_attributes(_CLASS, *_FIELDS, *_RULES),
)


def definition(op: Any) -> tuple[Any, ...]:
    """The arguments of its constructor."""
    _DEFINITIONS.require()
    *rest, tags = (getattr(op, name) for name in _FIELDS)
    return *rest, tuple(tag.name for tag in tags or ())


def define(namespace: str, name: str, schema: str, function: Any, tags: tuple[str, ...]) -> Any:
    """It takes the place of any earlier op of that name, as running the definition again would."""
    import torch

    library: Any = torch.library
    return library.CustomOpDef(namespace, name, schema, function, [getattr(torch.Tag, tag) for tag in tags])


def registrations(op: Any) -> list[tuple[Any, ...]]:
    """Each as the name of the public method that makes it, and that method's arguments."""
    found: list[tuple[Any, ...]] = []
    for device, kernel in op._backend_fns.items():
        found.append(("register_kernel", device, inspect.getclosurevars(inspect.unwrap(kernel)).nonlocals["fn"]))
    found += (("register_torch_dispatch", cls, rule) for cls, rule in op._torch_dispatch_fns.items())
    casts = getattr(op, "_autocast_dtype", None) or {
        device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")
    }
    found += (("register_autocast", device, dtype) for device, dtype in casts.items() if dtype)
    found += (
        (name, rule) for name, rule in (("register_fake", op._abstract_fn), ("register_vmap", op._vmap_fn)) if rule
    )
    if op._backward_fn:
        found.append(("register_autograd", op._backward_fn, op._setup_context_fn))
    return found


def defined() -> dict[str, Any]:
    """By name, as "namespace::name"."""
    return dict(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}))


def home_of(op: Any) -> Any:
    """The function that it was made from."""
    _DEFINITIONS.require()
    return op._init_fn

"""Private parts of tensors, loaders and scalers that copying them needs. Runs in every process.

Importing this does not import torch.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
NO_HOOKS = (None, None)
#: By attribute: the class that has it, and what a copy gets in its place.
_OF_THE_PROCESS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "_iterator": ("DataLoader", lambda workers: None),
    "_per_optimizer_states": ("GradScaler", lambda states: collections.defaultdict(states.default_factory)),
}

_HOOKS = Feature(
    "Copying a tensor's hooks",
    "torch",
    "they stay in the process that registered them",
    needs=[f"torch:Tensor.{name}" for name in _HOOK_TABLES],
)
_SUBCLASSES = Feature(
    "Copying parameters", "torch", "a model stays where it was made", needs=["torch:Tensor._make_subclass"]
)
_NEGATED_VIEWS = Feature(
    "Copying a negated view", "torch", "one must be resolved with `.resolve_neg()`", needs=["torch:Tensor._neg_view"]
)
_TYPED_STORAGES = Feature(
    "Copying a TypedStorage",
    "torch",
    "one stays where it was made",
    probe=uses_attributes("torch:TypedStorage", "_untyped_storage"),
)
_IN_USE = Feature(
    "Copying a loader or a scaler that is in use",
    "torch",
    "a loader with persistent workers, or a scaler in mid-step, stays where it is",
    probe=lambda: (
        uses_attributes("torch.utils.data:DataLoader", "_iterator")()
        and uses_attributes("torch.amp:GradScaler", "_per_optimizer_states")()
    ),
)


def hook_tables(tensor: Any) -> tuple[Any, ...]:
    """A leaf's live tables of hooks, with None for each that is empty."""
    return tuple(getattr(tensor, name) or None for name in _HOOK_TABLES) if _HOOKS.holds else NO_HOOKS


def set_hook_tables(tensor: Any, tables: tuple[Any, ...]) -> None:
    """A leaf takes what `hook_tables` gave."""
    if not _HOOKS.holds:
        return
    for name, wanted in zip(_HOOK_TABLES, tables, strict=True):
        present = getattr(tensor, name)
        if wanted is not None and wanted is not present:
            setattr(tensor, name, wanted)
        elif wanted is None and present:
            present.clear()


def as_subclass(cls: Any, tensor: Any) -> Any:
    """A leaf of that class, made without its constructor. The public `as_subclass` would give a view."""
    _SUBCLASSES.require()
    return type(tensor)._make_subclass(cls, tensor)


def negated_view(tensor: Any) -> Any:
    _NEGATED_VIEWS.require()
    return tensor._neg_view()


def untyped(storage: Any) -> Any:
    """The public way warns that a TypedStorage is deprecated."""
    _TYPED_STORAGES.require()
    return storage._untyped_storage


def typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def process_local_parts(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A loader's persistent workers and a scaler's half-finished step stay in their process; a copy gets these."""
    return {
        name: replace(attributes[name])
        for name, (owner, replace) in _OF_THE_PROCESS.items()
        if name in attributes and any(base.__name__ == owner for base in cls.__mro__) and _IN_USE.holds
    }

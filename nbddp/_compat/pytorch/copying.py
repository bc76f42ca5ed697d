"""Private parts of tensors, loaders and scalers that copying them needs. Runs in every process.

Importing this does not import torch.
"""

from __future__ import annotations

import collections
import contextlib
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
_SPARSE = Feature(
    "Copying a sparse tensor", "torch", "one stays where it was made", ["torch:Tensor._indices", "torch:Tensor._values"]
)
_SHARED_MEMORY = Feature(
    "Following share_memory_()",
    "torch",
    "it must be called again on the other side",
    ["torch:UntypedStorage._get_shared_fd", "torch.multiprocessing.reductions:shared_cache"],
)
_VERSIONS = Feature(
    "Seeing a write to a tensor",
    "torch",
    "a plain cell's write of the values that it had does not reach the other ranks",
    ["torch:Tensor._version"],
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


def version_of(tensor: Any) -> int | None:
    """A count of the writes to it and to its views. None if it keeps none."""
    try:
        return tensor._version if _VERSIONS.holds else None
    except RuntimeError:  # it was made in inference mode
        return None


def hook_tables(tensor: Any) -> tuple[Any, ...]:
    """A leaf's live tables of hooks, with None for each that is empty."""
    return tuple(getattr(tensor, name) or None for name in _HOOK_TABLES) if _HOOKS.holds else NO_HOOKS


def has_hooks(tensor: Any) -> bool:
    return _HOOKS.holds and bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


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


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """Its own indices and values. The public way refuses a tensor that is not coalesced."""
    layout, tensor = str(tensor.layout), tensor.detach()
    if layout.endswith("coo"):
        _SPARSE.require()
        return tensor._indices(), tensor._values()
    if layout.endswith("r"):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def was_put_in_shared_memory(storage: Any) -> bool:
    """`is_shared` is also true of a mapped file, and of every batch that a loader worker has sent."""
    if not (storage.is_shared() and _SHARED_MEMORY.holds):
        return False
    from torch.multiprocessing import reductions

    with contextlib.suppress(RuntimeError):  # under the strategy "file_system"
        if storage._get_shared_fd() < 0:
            return False
    own = reductions.StorageWeakRef(storage)
    return own.cdata not in [sent.cdata for sent in list(reductions.shared_cache.values())]


def process_local_parts(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A loader's persistent workers and a scaler's half-finished step stay in their process; a copy gets these."""
    return {
        name: replace(attributes[name])
        for name, (owner, replace) in _OF_THE_PROCESS.items()
        if name in attributes and any(base.__name__ == owner for base in cls.__mro__) and _IN_USE.holds
    }

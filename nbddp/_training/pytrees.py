"""Batches and model outputs are nests of tuples, lists, mappings and dataclasses. Runs wherever the helpers do.

Rebuilding a nest keeps its types, with no class to register first, and never changes the original.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash

_SCALARS = (str, bytes, int, float, type(None))


def tensors_in(nest: Any) -> list[torch.Tensor]:
    """Every tensor in the nest, in order."""
    if isinstance(nest, torch.Tensor):
        return [nest]
    found: list[torch.Tensor] = []
    for part in _parts(nest) or ():
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif not isinstance(part, _SCALARS):
            found += tensors_in(part)
    return found


def grad_fns_in(nest: Any) -> list[torch.autograd.graph.Node]:
    """The autograd nodes that made the nest's tensors, each once."""
    return list({id(node): node for tensor in tensors_in(nest) if (node := tensor.grad_fn) is not None}.values())


def rebuilt(like: Any, parts: list[Any]) -> Any:
    """A container of the same type and keys as `like`, holding `parts`."""
    if isinstance(like, Mapping):
        if not isinstance(like, MutableMapping):
            return dict(zip(like, parts, strict=True))
        # Copying a home-made mapping would share the dict inside it; dict and UserDict know how to be copied.
        result = copy.copy(like) if isinstance(like, dict) or hasattr(like, "__copy__") else {}
        for key, part in zip(like, parts, strict=True):
            result[key] = part
        return result
    if isinstance(like, tuple) and hasattr(like, "_make"):
        return like._make(parts)
    if isinstance(like, (tuple, list)):
        return type(like)(parts)
    clone = copy.copy(like)
    for field, part in zip(dataclasses.fields(like), parts, strict=True):
        object.__setattr__(clone, field.name, part)  # it may be frozen
    return clone


def mapped(change: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """The nest with `change` applied to what `is_leaf` accepts. Containers with nothing to change are kept."""
    if is_leaf(nest):
        return change(nest)
    parts = _parts(nest)
    if parts is None:
        return nest
    changed = [mapped(change, part, is_leaf) for part in parts]
    return nest if all(new is old for new, old in zip(changed, parts, strict=True)) else rebuilt(nest, changed)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`. Objects with a `to` of their own (packed sequences, encodings, graphs) move themselves."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # Only a copy to an accelerator is ordered before the kernels that read it.
            return value.to(device, non_blocking=device.type != "cpu")
        moved = value.to(device)
        return value if moved is None else moved

    def movable(value: Any) -> bool:
        # A value with physical units has a `to` as well, for converting them.
        return callable(getattr(type(value), "to", None)) and not hasattr(value, "units")

    return mapped(move, batch, movable)


def rows_in(batch: Any) -> int | None:
    """The first dimension that the batch's tensors and arrays share; None if they do not share one."""
    lengths: set[int] = set()

    def measure(array: Any) -> Any:
        lengths.add(len(array))
        return array

    mapped(measure, batch, _has_rows)
    if not lengths:
        return len(batch) if isinstance(batch, list) else None
    return lengths.pop() if len(lengths) == 1 else None


def take_rows(batch: Any, total: int, rows: slice) -> Any:
    """Some rows of a ready-made batch of `total` samples. Lists of strings or numbers are cut with the tensors."""

    def is_column(value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return len(value) == total and all(isinstance(item, _SCALARS) for item in value)
        return _has_rows(value)

    taken = mapped(lambda column: column[rows], batch, is_column)
    return batch[rows] if taken is batch else taken


def fingerprint(nest: Any) -> str:
    """A digest of the nest's tensors, arrays, numbers and strings that is the same in every process."""
    digest = xxhash.xxh3_64()

    def feed(value: Any) -> None:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            if value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized):
                digest.update(raw_bytes(value).data)
        elif isinstance(value, (np.ndarray, np.generic)):
            if not value.dtype.hasobject:
                digest.update(value.tobytes())
        elif isinstance(value, _SCALARS):
            digest.update(repr(value).encode(errors="replace"))
        else:
            for part in _parts(value) or ():
                feed(part)

    feed(nest)
    return digest.hexdigest()


def raw_bytes(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The elements of a dense tensor of any dtype, and not the rest of its storage."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    return flat.view(torch.uint8).numpy()


def _has_rows(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0


def _parts(nest: Any) -> list[Any] | tuple[Any, ...] | None:
    if isinstance(nest, (tuple, list)):
        return nest
    if isinstance(nest, Mapping):
        return list(nest.values())
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    return None

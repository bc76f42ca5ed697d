"""How the ranks' values become one, for `gather` and `mean`.

Every rank runs these functions on the same values, so every rank gets the same result or the same error.
"""

from __future__ import annotations

import functools
import numbers
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from nbddp import _host
from nbddp._training import batch_shares, pytrees
from nbddp._training.collectives.differentiable import all_reduce_gradient, keep_zero_gradients_zero
from nbddp._training.collectives.exchange import by_rank, is_dataset

_DATASET, _OTHER = "a Hugging Face dataset", "a single value"
_ROWS = ("a tensor", "an array", "a DataFrame", "a Series", "a list", _DATASET)
_SAME_STRUCTURE = "Pass the same structure on every rank, with empty lists or tensors where a rank has nothing."


@dataclass(frozen=True)
class Place:
    """Where in the value we are, and who is looking."""

    caller: str
    rank: int
    batch_weight: float
    path: str = "value"

    def inside(self, key: object) -> Place:
        return replace(self, path=f"{self.path}[{key!r}]")

    def refuse(
        self, what: str, found: Sequence[object], ranks: Sequence[int] | None = None, cure: str = _SAME_STRUCTURE
    ) -> NoReturn:
        raise ValueError(
            f"{self.caller}: the {what} of {self.path} differs between ranks ({by_rank(found, ranks)}). {cure}"
        )


def concatenated(values: list[Any], place: Place) -> Any:
    """Rows joined in rank order, dicts and tuples entered, and anything else listed by rank."""
    kinds = [_kind(value) for value in values]
    if all(kind in _ROWS for kind in kinds):
        # What a rank with an empty shard passes has whatever type, dtype and shape its code had to hand.
        ranks = [rank for rank, value in enumerate(values) if len(value)]
        if not ranks and _DATASET in kinds:
            return values[kinds.index(_DATASET)]
        if not ranks:
            return max(values, key=lambda value: getattr(value, "ndim", 0))[:0]
        if len({kinds[rank] for rank in ranks}) == 1:
            _check_order(values)
            return _join_rows(kinds[ranks[0]], values, ranks, place)
    if len(set(kinds)) > 1:
        place.refuse("type", [_describe(value) for value in values])
    if kinds[0] != _OTHER:
        like, columns = _columns(values, range(len(values)), place)
        return pytrees.rebuilt(like, [concatenated(column, place.inside(key)) for key, column in columns])
    if all(isinstance(value, torch.Tensor) for value in values):
        return _join_rows("a tensor", _promoted([value[None] for value in values]), range(len(values)), place)
    if all(isinstance(value, np.ndarray) for value in values):
        return np.stack(values)
    return list(values)


def averaged(values: list[Any], weights: list[float], place: Place) -> Any:
    """The weighted mean, inside dicts, tuples and lists. A value of weight 0 may be anything."""
    ranks = [rank for rank, weight in enumerate(weights) if weight]
    counted = [values[rank] for rank in ranks]
    kinds = [_kind(value) for value in counted]
    if len(set(kinds)) > 1:
        place.refuse("type", [_describe(value) for value in counted], ranks)
    if kinds[0] in ("a dict", "a tuple", "a list"):
        like, columns = _columns(values, ranks, place)
        return pytrees.rebuilt(like, [averaged(column, weights, place.inside(key)) for key, column in columns])
    for rank, value in zip(ranks, counted, strict=True):
        is_number = isinstance(value, (numbers.Complex, np.bool_, np.ndarray, torch.Tensor))
        if kinds[0] in (_OTHER, _DATASET) and not is_number:
            raise TypeError(
                f"{place.caller}: {place.path} is {_describe(value)} on rank {rank}, which has no mean. "
                "Pass numbers, tensors or arrays, or use nbddp.gather."
            )
    _same("shape", [tuple(getattr(value, "shape", ())) for value in counted], ranks, place)
    if any(isinstance(value, torch.Tensor) for value in counted):
        return _average_tensors(values, weights, ranks, place)
    if kinds[0] in ("a DataFrame", "a Series"):
        _same("labelling", [[sorted(map(str, axis)) for axis in value.axes] for value in counted], ranks, place)
    elif kinds[0] == _OTHER:
        counted = [value.item() if isinstance(value, (np.generic, np.ndarray)) else value for value in counted]
    elif kinds[0] == "an array":
        wide = [value.astype(np.result_type(value, np.float64)) for value in counted]
        mean: Any = sum(value * weights[rank] for rank, value in zip(ranks, wide, strict=True)) / sum(weights)
        dtype = np.result_type(*counted)
        return mean.astype(dtype) if dtype.kind in "fc" else mean
    return sum(value * weights[rank] for rank, value in zip(ranks, counted, strict=True)) / sum(weights)


def _check_order(values: list[Any]) -> None:
    """Rows that number just the samples that a prepared loader dealt to each rank are most likely its results."""

    def rows_in_batches(value: Any) -> int:
        batches = isinstance(value, list) and len(value) > 0 and _kind(value[0]) in _ROWS
        return sum(len(batch) for batch in value if _kind(batch) in _ROWS) if batches else len(value)

    if any(batch_shares.were_dealt(tuple(map(rows, values))) for rows in (len, rows_in_batches)):
        _host.current.notice(
            "nbddp.gather joined results from a prepared loader, so they are not in the dataset's order: each rank "
            "had a part of every batch. To evaluate or predict, loop over nbddp.shard(loader) instead."
        )


def _average_tensors(values: list[Any], weights: list[float], ranks: list[int], place: Place) -> torch.Tensor:
    tensors = [values[rank] for rank in ranks if isinstance(values[rank], torch.Tensor)]
    own = values[place.rank]
    device = own.device if isinstance(own, torch.Tensor) else tensors[0].device
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float64)
    in_graph = _in_graph(values)
    total = torch.zeros(tensors[0].shape, dtype=wide, device=device)
    for rank in ranks:
        part = torch.as_tensor(values[rank], dtype=wide, device=device)
        total = total + (part if in_graph and rank == place.rank else part.detach()) * weights[rank]
    total = total / sum(weights)
    if in_graph and place.rank not in ranks:
        keep_zero_gradients_zero(own)
        total = total + own.flatten()[:0].sum()  # nothing, but this rank's backward pass must meet the others'
    if in_graph and len(values) > 1:
        total = all_reduce_gradient(total, place.batch_weight)
    return total.to(dtype)


def _join_rows(kind: str, values: list[Any], ranks: Sequence[int], place: Place) -> Any:
    parts = [values[rank] for rank in ranks]
    if kind == "a list":
        return [item for part in parts for item in part]
    if kind in ("a DataFrame", "a Series"):
        pandas = sys.modules["pandas"]
        _same("list of columns", [sorted(map(str, getattr(part, "columns", ()))) for part in parts], ranks, place)
        # Frames built on each rank all count from 0. Any other index carries meaning, and is kept.
        fresh = all(part.index.name is None and part.index.equals(pandas.RangeIndex(len(part))) for part in parts)
        return pandas.concat(parts, ignore_index=fresh)
    if kind == _DATASET:
        _same("list of columns", [sorted(part.column_names) for part in parts], ranks, place)
        return sys.modules["datasets"].concatenate_datasets(parts)
    shapes = [tuple(part.shape[1:]) for part in parts]
    if len(set(shapes)) > 1:
        cure = (
            f"Gather them as a list: list({place.path}) in its place gives all the rows, and [{place.path}] one item "
            "for each rank. Or pad them to one shape."
        )
        place.refuse("shape after the first dimension", shapes, ranks, cure)
    if kind == "an array":
        _same("dtype", ["str" if part.dtype.kind in "US" else part.dtype for part in parts], ranks, place)
        masked = any(isinstance(part, np.ma.MaskedArray) for part in parts)
        return np.ma.concatenate(parts) if masked else np.concatenate(parts)  # type: ignore[no-untyped-call]
    _same("dtype", [part.dtype for part in parts], ranks, place)
    own = values[place.rank]
    device = own.device if place.rank in ranks else parts[0].device
    in_graph = _in_graph(values)
    joined = torch.cat([(part if in_graph and part is own else part.detach()).to(device) for part in parts])
    if in_graph and place.rank not in ranks:
        joined = joined + own.sum().to(joined)  # nothing, but this rank's backward pass must meet the others'
    return all_reduce_gradient(joined, place.batch_weight) if in_graph and len(values) > 1 else joined


def _columns(values: list[Any], ranks: Sequence[int], place: Place) -> tuple[Any, list[tuple[Any, list[Any]]]]:
    """A container to copy, and for each of its keys every rank's item. Only `ranks` must have that key."""
    like = values[ranks[0]]
    if not isinstance(like, Mapping):
        _same("length", [len(values[rank]) for rank in ranks], ranks, place)
        # A rank that does not count may have passed anything.
        rows = [v if isinstance(v, (tuple, list)) and len(v) == len(like) else [None] * len(like) for v in values]
        return like, list(enumerate(map(list, zip(*rows, strict=True))))
    keys = dict.fromkeys(key for rank in ranks for key in values[rank])
    # Tallies in defaultdicts need not have met the same keys.
    if all(isinstance(values[rank], defaultdict) and values[rank].default_factory for rank in ranks):
        like = defaultdict(like.default_factory, keys)  # type: ignore[attr-defined]
    elif any(len(values[rank]) != len(keys) for rank in ranks):
        place.refuse("list of keys", [sorted(values[rank], key=repr) for rank in ranks], ranks)
    return like, [(key, [_item(value, key) for value in values]) for key in keys]


def _item(mapping: Any, key: Any) -> Any:
    if isinstance(mapping, defaultdict) and mapping.default_factory and key not in mapping:
        return mapping.default_factory()
    return mapping.get(key) if isinstance(mapping, Mapping) else None


def _promoted(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor.to(dtype) for tensor in tensors]


def _in_graph(values: list[Any]) -> bool:
    return torch.is_grad_enabled() and all(isinstance(v, torch.Tensor) and v.requires_grad for v in values)


def _same(what: str, found: Sequence[object], ranks: Sequence[int], place: Place) -> None:
    if any(str(item) != str(found[0]) for item in found):
        place.refuse(what, found, ranks)


def _kind(value: Any) -> str:
    pandas = sys.modules.get("pandas")
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim:
        return "a tensor" if isinstance(value, torch.Tensor) else "an array"
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        return "a DataFrame" if isinstance(value, pandas.DataFrame) else "a Series"
    if is_dataset(value):
        return _DATASET
    if isinstance(value, list):
        return "a list"
    if isinstance(value, Mapping):
        return "a dict"
    return "a tuple" if isinstance(value, tuple) and not isinstance(value, torch.Size) else _OTHER


def _describe(value: Any) -> str:
    if (kind := _kind(value)) != _OTHER:
        return kind
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"a 0-dimensional {type(value).__name__}"
    return "None" if value is None else f"of type {type(value).__name__}"

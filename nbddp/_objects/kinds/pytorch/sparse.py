"""Sparse tensors. Runs wherever they are scanned or patched.

One is made over the storages of its indices and values, so a change to those is patched in place, and what
`values()` returned stays a view of it.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch

from nbddp._compat.pytorch import copying
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning, as_dict, attributes, items_of
from nbddp._objects.kinds.pytorch.layouts import Layout
from nbddp._protocol.records import Kind, Record, Trait


def is_sparse(t: torch.Tensor) -> bool:
    plain = type(t).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and str(t.layout).startswith("torch.sparse") and not t.is_meta


def _made(cls: Any, layout: torch.layout, layouts: Any, shape: Any, coalesced: bool) -> torch.Tensor:
    parts = [Layout(*part).tensor() for part in layouts]
    parts = [part.to(parts[-1].device) for part in parts]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each process would say that the layout is in beta
        if layout is torch.sparse_coo:
            t = torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
        else:
            first, second, values = parts
            t = torch.sparse_compressed_tensor(first, second, values, shape, layout=layout, check_invariants=False)
        return t if cls is torch.Tensor else copying.as_subclass(cls, t)


def _layout_of(part: torch.Tensor) -> Layout:
    """A stride of 0 over one element means nothing, but the CPU's `to_dense` then gives zeros."""
    layout = Layout.of(part)
    strides = (stride or int(size == 1) for size, stride in zip(layout.shape, layout.strides, strict=True))
    return layout._replace(strides=tuple(strides))


class _Sparse(Handler):
    takes_objects = True

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        layouts = tuple(tuple(_layout_of(part)) for part in copying.sparse_parts(obj))
        coalesced = obj.layout is torch.sparse_coo and obj.is_coalesced()
        shell = _made, (type(obj), obj.layout, layouts, tuple(obj.shape), coalesced)
        return Parts(Kind.OBJECT, shell, self.state_of(obj), Trait.PARAMETER * isinstance(obj, torch.nn.Parameter))

    def state_of(self, obj: Any) -> Any:
        return (obj.requires_grad, obj.grad, items_of(vars(obj))) if obj.is_leaf else (False, None, items_of(vars(obj)))

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        _give(obj, state)

    def adopts_surely(self, obj: Any) -> bool:
        return True

    def adopt(self, obj: Any, fresh: Any) -> bool:
        if type(obj) is not type(fresh) or obj.layout is not fresh.layout:
            return False
        state = self.state_of(fresh)
        if obj.layout is torch.sparse_coo:
            obj.grad, obj.data = None, fresh.data
        else:  # assigning its `data` does nothing
            torch.utils.swap_tensors(obj, fresh)
        _give(obj, state)
        return True

    def children(self, obj: Any) -> Any:
        return attributes(obj)


def _give(t: torch.Tensor, state: Any) -> None:
    requires_grad, grad, own = state
    if t.is_leaf:
        t.requires_grad_(requires_grad)
        t.grad = grad if grad is None else grad.to(t.device)
    vars(t).clear()
    vars(t).update(as_dict(own))


SPARSE = _Sparse()

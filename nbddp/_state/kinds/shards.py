"""DTensors. Each rank reports its own part, and the notebook puts the whole together.

No collective is involved, so a sharded model comes back even from a cell that failed or was stopped.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from nbddp._protocol.records import Kind, Record
from nbddp._state import devices
from nbddp._state.kinds.base import Handler, Parts

if TYPE_CHECKING:
    from nbddp._state.patch import Patch
    from nbddp._state.scan import Scan


def is_shard(obj: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(obj, module.DTensor)


def _region(t: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(type(placement) not in (Shard, Replicate) for placement in t.placements):
        raise TypeError(f"a DTensor placed as {t.placements} has no plain parts; call .full_tensor() on it")
    shape, offset = compute_local_shape_and_global_offset(t.shape, t.device_mesh, t.placements)
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=False))


class _Shards(Handler):
    def describe(self, obj: Any, scan: Scan) -> Parts:
        local = obj._local_tensor.detach().contiguous()
        content = devices.source(local.reshape(-1).view(torch.uint8))
        shell = (isinstance(obj, torch.nn.Parameter), obj.dtype, tuple(obj.shape))
        leaf = obj.is_leaf
        state = (_region(obj), tuple(local.shape), leaf and obj.requires_grad, obj.grad if leaf else None)
        return Parts(Kind.SHARD, shell, state, content=content)

    def create(self, shell: Any, record: Record, patch: Patch) -> Any:
        if not patch.table.in_notebook:
            raise TypeError("one rank's part of a DTensor cannot be given to another rank")
        is_parameter, dtype, shape = shell
        whole = torch.zeros(shape, dtype=dtype)
        return torch.nn.Parameter(whole, requires_grad=False) if is_parameter else whole

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        if not state:
            return
        if is_shard(obj):  # a rank is being given back a part of its own
            obj._local_tensor.detach().copy_(_part(record, obj.dtype, state[1], patch))
        else:
            for variant, (region, shape, _, _) in patch.variants(record):
                if variant.blobs[0].size:
                    obj.detach()[region] = _part(variant, obj.dtype, shape, patch)
        obj.requires_grad_(state[2])
        obj.grad = state[3]

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return [(".grad", obj.grad)] if obj.is_leaf else []


def _part(record: Record, dtype: torch.dtype, shape: tuple[int, ...], patch: Patch) -> torch.Tensor:
    data = patch.blobs.private(record.blobs[0])
    return devices.from_host(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)


def part_of(like: Any, whole: torch.Tensor) -> Any:
    """This rank's part of `whole`, placed as the DTensor `like` is."""
    local = whole.detach()[_region(like)].to(like._local_tensor.device, copy=True).contiguous()
    return type(like).from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def take_part(t: Any, whole: torch.Tensor, grad: Any, requires_grad: bool) -> None:
    """The notebook changed the whole tensor; keep the sharding, and take this rank's part of the change."""
    t._local_tensor.detach().copy_(whole[_region(t)])
    t.requires_grad_(requires_grad)
    t.grad = grad if grad is None or is_shard(grad) else part_of(t, grad)


SHARD = _Shards()

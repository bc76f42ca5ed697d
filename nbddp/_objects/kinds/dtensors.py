"""DTensors. Each rank reports its own part, and the notebook puts the whole together. Runs on both sides.

No collective is involved, so a sharded model comes back even from a cell that failed or was stopped.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from nbddp import _host
from nbddp._compat.pytorch.fsdp import local_part
from nbddp._objects.buffers import devices
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning
from nbddp._protocol.records import Kind, Record


def is_shard(obj: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(obj, module.DTensor)


def may_exist() -> bool:
    return "torch.distributed.tensor" in sys.modules


def _is_strided(placement: Any) -> bool:
    return hasattr(placement, "split_factor")


def _has_plain_parts(t: Any) -> bool:
    """Whether each rank's part is one block of the whole. FSDP over tensor parallelism splits a block again."""
    for index, placement in enumerate(t.placements):
        if _is_strided(placement):
            later = enumerate(t.placements[index + 1 :], index + 1)
            sizes = [t.device_mesh.size(i) for i, other in later if getattr(other, "dim", None) == placement.dim]
            if placement.split_factor != math.prod(sizes):
                return False
        elif type(placement).__name__ not in ("Shard", "Replicate"):
            return False
    return True


def _region(t: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole."""
    if not _has_plain_parts(t):
        raise TypeError(f"a DTensor placed as {t.placements} has no plain parts; call .full_tensor() on it")
    coordinate = t.device_mesh.get_coordinate()
    if coordinate is None:
        return tuple(slice(0, 0) for _ in t.shape)
    spans = [range(length) for length in t.shape]
    splits = [(index, placement) for index, placement in enumerate(t.placements) if hasattr(placement, "dim")]
    for index, placement in sorted(splits, key=lambda split: _is_strided(split[1])):
        step = -(-len(spans[placement.dim]) // t.device_mesh.size(index))  # as torch.chunk splits
        spans[placement.dim] = spans[placement.dim][step * coordinate[index] : step * (coordinate[index] + 1)]
    if math.prod(map(len, spans)) != local_part(t).numel():
        raise TypeError("its parts are not of the sizes that torch would give them; call .full_tensor() on it")
    return tuple(slice(span.start, span.stop) for span in spans)


class _Shards(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        local = local_part(obj).detach()
        if type(local).__name__ == "AsyncCollectiveTensor":
            local = local.wait()
        content = devices.source(local.contiguous().reshape(-1).view(torch.uint8))
        shell = (isinstance(obj, torch.nn.Parameter), obj.dtype, tuple(obj.shape))
        leaf = obj.is_leaf
        grad = obj.grad if leaf and (not is_shard(obj.grad) or _has_plain_parts(obj.grad)) else None
        state = (_region(obj), tuple(local.shape), leaf and obj.requires_grad, grad)
        return Parts(Kind.SHARD, shell, state, content=content)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        if not patch.table.in_notebook:
            raise TypeError("one rank's part of a DTensor cannot be given to another rank")
        is_parameter, dtype, shape = shell
        whole = torch.zeros(shape, dtype=dtype, device="cpu")
        return torch.nn.Parameter(whole, requires_grad=False) if is_parameter else whole

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if not state:
            return
        if is_shard(obj):  # a rank is being given back a part of its own
            local_part(obj).detach().copy_(_part(record, obj.dtype, state[1], patch))
        else:
            # The first rank's go last, and so win where several ranks hold the same part.
            for variant, (region, shape, _, _) in reversed(list(patch.variants(record))):
                if variant.blobs[0].size:
                    obj.detach()[region] = _part(variant, obj.dtype, shape, patch)
        obj.requires_grad_(state[2])
        obj.grad = state[3]

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return [(".grad", obj.grad)] if obj.is_leaf else []


def _part(record: Record, dtype: torch.dtype, shape: tuple[int, ...], patch: Patching) -> torch.Tensor:
    return devices.tensor_over(patch.blobs.private(record.blobs[0]), dtype, shape)


def part_of(like: Any, whole: torch.Tensor) -> Any:
    """This rank's part of `whole`, placed as the DTensor `like` is."""
    local = whole.detach()[_region(like)].to(local_part(like).device, copy=True).contiguous()
    return type(like).from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def take_part(t: Any, whole: torch.Tensor, grad: Any, requires_grad: bool) -> None:
    """The notebook changed the whole tensor; keep the sharding, and take this rank's part of the change."""
    if whole.shape != t.shape or whole.dtype != t.dtype:
        _host.current.notice(
            f"a sharded tensor of {tuple(t.shape)} {t.dtype} became {tuple(whole.shape)} {whole.dtype} in the "
            "notebook, which its shards cannot follow. `%ddp restart` shards it afresh."
        )
    if whole.shape != t.shape:
        return
    local_part(t).detach().copy_(whole[_region(t)])
    t.requires_grad_(requires_grad)
    t.grad = grad if grad is None or is_shard(grad) else part_of(t, grad)


SHARD = _Shards()

"""Tensors and their storages. The storage carries the bytes and a tensor only its layout, so views stay views.

Runs wherever they are scanned or patched. A tensor travels with its gradient, hooks and attributes, but not with its
autograd graph.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

import torch

from nbddp._compat.pytorch import copying
from nbddp._objects.buffers import devices, mappings
from nbddp._objects.buffers.blobs import Source
from nbddp._objects.kinds import dtensors
from nbddp._objects.kinds.base import Form, Handler, Items, Parts, Patching, Scanning, as_dict, attributes, items_of
from nbddp._objects.kinds.instances import Objects, checked
from nbddp._objects.kinds.pytorch import sparse
from nbddp._objects.kinds.pytorch.layouts import Layout
from nbddp._protocol.records import Kind, Record, Trait

#: bitsandbytes marks its managed memory so. It looks like the CPU's and must stay where it is; a copy is ordinary.
_PAGING = ("is_paged", "page_deviceid")
_CPU, _PLAIN_CLASSES = torch.device("cpu"), (torch.Tensor, torch.nn.Parameter)


def is_ordinary(t: torch.Tensor) -> bool:
    """Whether it is a strided view of one storage, unlike sparse, quantized, lazy and wrapper tensors."""
    plain = type(t) in _PLAIN_CLASSES or (
        type(t).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not torch.nn.parameter.is_lazy(t)
    )
    return plain and t.layout is torch.strided and not (t.is_quantized or t.is_nested or t.is_meta)


def is_movable(t: torch.Tensor) -> bool:
    return is_ordinary(t) and not vars(t).get("is_paged")


def is_readable(t: torch.Tensor) -> bool:
    """A later replay of a compiled CUDA graph takes away the memory of its outputs, gradients included."""
    try:
        return not is_ordinary(t) or t.untyped_storage().data_ptr() >= 0
    except RuntimeError:
        return False


class _TypedStorages(Objects):
    """torch would pickle one by `torch.save`, and so bring it back on the same GPU."""

    def reduced(self, obj: Any) -> Any:
        return copying.typed, (copying.untyped(obj), obj.dtype)


class _OwnDevice:
    def __reduce__(self) -> Any:
        return devices.own_device, ()


class _Composites(Objects):
    """Lazy, quantized and wrapper tensors. Their parts are ordinary tensors, and only a wrapper names a device."""

    def reduced(self, obj: Any) -> Any:
        return _on_own_device(super().reduced(obj)) if obj.is_cuda else super().reduced(obj)

    def adopt(self, obj: Any, fresh: Any) -> bool:
        obj.__class__ = type(fresh)
        obj.data = fresh.data
        vars(obj).clear()
        vars(obj).update(vars(fresh))
        return True


def _on_own_device(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_on_own_device, value))
    return _OwnDevice() if type(value) is torch.device and value.type == "cuda" else value


class _Storages(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        size = obj.nbytes()
        if obj.device.type != "cpu":
            return Parts(Kind.STORAGE, size, traits=Trait.GPU, content=self.content(obj, scan))
        if not obj.resizable() and size and (window := scan.array_around(obj.data_ptr(), size)):  # torch.from_numpy
            return Parts(Kind.STORAGE, (*window, size))
        traits = Trait.SHARED_MEMORY if copying.was_put_in_shared_memory(obj) else 0
        return Parts(Kind.STORAGE, size, bool(traits), traits, self.content(obj, scan))

    def form(self, obj: Any, scan: Scanning) -> Form | None:
        on_cpu = obj.device == _CPU
        if on_cpu and (obj.is_shared() or not obj.resizable()):
            return None
        return (Kind.STORAGE, obj.nbytes(), on_cpu), ()

    def content(self, obj: Any, scan: Scanning) -> Source:
        return scan.host_memory(obj.data_ptr(), obj.nbytes(), obj) if obj.device == _CPU else scan.gpu_memory(obj)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        if isinstance(shell, tuple):
            array, offset, size = shell
            return devices.from_host(mappings.at(array.ctypes.data + offset, size, array)).untyped_storage()
        device = patch.device_for(record)
        if device != "cpu":
            storage = torch.empty(shell, dtype=torch.uint8, device=device).untyped_storage()
            patch.upload(record.blobs[0], storage, is_new=True)
            return storage
        if mapped := patch.blobs.mapped(record.blobs[0]):
            return devices.from_host(mapped).untyped_storage()
        storage = torch.UntypedStorage(shell)
        patch.blobs.overwrite(record.blobs[0], storage.data_ptr())
        return storage

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if state and obj.device.type == "cpu" and not obj.is_shared():
            _share(obj, patch)
        if old is None or not record.blobs:
            return
        if obj.device == _CPU:
            patch.overwrite(record.blobs[0], obj.data_ptr())
        else:
            patch.upload(record.blobs[0], obj, is_new=False)


def _share(storage: Any, patch: Patching) -> None:
    """It is shared with this process's loader workers, as it would be in a script, and with no other rank."""
    try:
        storage.share_memory_()
    except RuntimeError as error:
        patch.tell(f"is not in shared memory here, so loader workers will not see changes to it ({error}).")


class _Tensors(Handler):
    def refined(self, obj: Any) -> Handler:
        return sparse.SPARSE if sparse.is_sparse(obj) else _COMPOSITE

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        if dtensors.is_shard(obj):
            return dtensors.SHARD.describe(obj, scan)
        if not is_ordinary(obj):
            return self.refined(obj).describe(obj, scan)
        traits = 0 if obj.device.type == "cpu" else Trait.GPU
        traits |= Trait.PARAMETER if isinstance(obj, torch.nn.Parameter) else 0
        return Parts(Kind.TENSOR, type(obj), self.state_of(obj), traits)

    def form(self, obj: Any, scan: Scanning) -> Form | None:
        cls = type(obj)
        if cls not in _PLAIN_CLASSES or obj.layout is not torch.strided or not obj.is_leaf:
            return None
        if obj.is_quantized or obj.is_nested or obj.is_meta or copying.has_hooks(obj):
            return None
        own, grad = obj.__dict__, obj.grad
        if (own and {*map(type, own.values())} != {bool}) or not (grad is None or is_readable(grad)):
            return None
        layout = obj.dtype, obj.storage_offset(), obj.shape, obj.stride(), obj.is_conj(), obj.is_neg()
        form = cls, layout, obj.is_cpu, obj.requires_grad, grad is None, *own.items()
        return form, (obj.untyped_storage(),) if grad is None else (obj.untyped_storage(), grad)

    def state_of(self, obj: Any) -> Any:
        if dtensors.is_shard(obj):
            return ()
        leaf = obj.is_leaf
        grad = obj.grad if leaf or obj.retains_grad else None
        grad = grad if grad is not None and is_readable(grad) else None
        hooks = copying.hook_tables(obj) if leaf else copying.NO_HOOKS
        own = {name: value for name, value in vars(obj).items() if name not in _PAGING}
        return tuple(Layout.of(obj)), leaf and obj.requires_grad, grad, hooks, items_of(own)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        empty = torch.empty(0, device="cpu")
        return empty if shell is torch.Tensor else copying.as_subclass(shell, empty)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if not state:
            return
        layout, (requires_grad, grad, hooks, own) = Layout(*state[0]), state[1:]
        if dtensors.is_shard(obj):
            patch.at_end(lambda: dtensors.take_part(obj, layout.tensor(), grad, requires_grad))
            return
        if old is None or Layout(*old[0]) != layout:
            set_layout(obj, layout, requires_grad)
        if obj.is_leaf:
            obj.requires_grad_(requires_grad)
            copying.set_hook_tables(obj, hooks)
        if obj.is_leaf or obj.retains_grad:
            set_grad(obj, grad, patch)
        _set_attributes(obj, own)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        if obj.is_leaf and not torch.nn.parameter.is_lazy(obj):
            yield ".grad", obj.grad
        if is_ordinary(obj):
            yield ".untyped_storage()", obj.untyped_storage()
        yield from attributes(obj)


def _set_attributes(t: torch.Tensor, own: Items) -> None:
    paging = {name: value for name, value in vars(t).items() if name in _PAGING}
    vars(t).clear()
    vars(t).update(as_dict(own), **paging)


def set_layout(t: torch.Tensor, layout: Layout, requires_grad: bool = True) -> None:
    with torch.inference_mode(t.is_inference()):
        if t.is_leaf and not requires_grad:
            t.requires_grad_(False)
        t.data = layout.tensor()


def set_grad(t: torch.Tensor, grad: torch.Tensor | None, patch: Patching) -> None:
    """A gradient follows its parameter's device."""
    if grad is None or grad.device == t.device:
        t.grad = grad
    elif not is_ordinary(grad):
        t.grad = grad.to(t.device)
    else:
        t.grad = None
        patch.move(grad, str(t.device), then=lambda: setattr(t, "grad", grad))


def repoint(tensors: Iterable[Any], storages: dict[int, Any]) -> None:
    """Put tensors on the storages that have replaced theirs, which are given by the old ones' ids."""
    for t in tensors:
        if isinstance(t, torch.Tensor) and is_ordinary(t) and id(t.untyped_storage()) in storages:
            set_layout(t, Layout.of(t)._replace(storage=storages[id(t.untyped_storage())]))


def reduce_copy(t: torch.Tensor) -> tuple[Any, ...]:
    """For a tensor with no identity to keep."""
    flat = t.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    data = mappings.at(flat.data_ptr(), flat.nbytes, flat) if flat.nbytes else b""
    return from_buffer, (pickle.PickleBuffer(data), t.dtype, tuple(t.shape), t.device.type != "cpu")


def from_buffer(data: memoryview, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> torch.Tensor:
    """Saved files name this function, in what `share` made of a list."""
    t = devices.tensor_over(data, dtype, shape)
    return t.to(devices.own()) if on_gpu else t


STORAGE, TENSOR, TYPED_STORAGE, _COMPOSITE = _Storages(), _Tensors(), _TypedStorages(), checked(_Composites())

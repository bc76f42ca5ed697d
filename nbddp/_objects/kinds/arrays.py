"""NumPy arrays. Runs wherever they are scanned or patched.

One that owns its memory carries the bytes, and a view refers to its owner, so views stay views.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from nbddp._objects.buffers import devices, mappings
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning, indexed
from nbddp._protocol.records import Kind, Record


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def is_dense(array: Any) -> bool:
    """Whether its elements fill one run of memory, in any order of axes."""
    return bool(array.flags.forc or array.transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous)


def owner_of(array: Any) -> Any:
    """The outermost array or torch storage whose memory this array uses; it may be the array itself."""
    torch = sys.modules.get("torch")
    owner, link = array, array
    while link is not None:
        if torch and isinstance(link, torch.Tensor):
            return link.untyped_storage()
        if type(link) in (np.ndarray, np.memmap) and is_dense(link):
            owner = link
        link = link.obj if isinstance(link, memoryview) else getattr(link, "base", None)
    return owner


def _file_of(array: Any) -> tuple[Any, ...] | None:
    """How to open a memory-mapped array again, if its file is all there is to it."""
    if type(array) is not np.memmap or not isinstance(array.base, mmap.mmap) or array.mode == "c":
        return None
    if not array.filename or not os.path.exists(array.filename):
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return os.fspath(array.filename), array.dtype, "r" if array.mode == "r" else "r+", array.offset, array.shape, order


class _Arrays(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        owner = owner_of(obj)
        if owner is not obj:
            offset = address(obj) - (address(owner) if isinstance(owner, np.ndarray) else owner.data_ptr())
            shell = (owner, type(obj), obj.dtype, obj.shape, obj.strides, offset if obj.size else 0)
            return Parts(Kind.VIEW, shell, self.state_of(obj))
        if file := _file_of(obj):
            return Parts(Kind.VIEW, (None, file), self.state_of(obj))
        if obj.dtype.hasobject:
            return Parts(Kind.ARRAY, (obj.dtype, obj.shape, obj.strides if is_dense(obj) else None), self.state_of(obj))
        dense = obj if is_dense(obj) else np.ascontiguousarray(obj)
        content = scan.host_memory(address(dense), dense.nbytes, dense)
        return Parts(Kind.ARRAY, (obj.dtype, obj.shape, dense.strides), self.state_of(obj), content=content)

    def state_of(self, obj: Any) -> Any:
        has_members = obj.dtype.hasobject and owner_of(obj) is obj
        return obj.flags.writeable, tuple(obj.ravel().tolist()) if has_members else None

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        if record.kind is Kind.VIEW:
            return np.memmap(*shell[1]) if shell[0] is None else _view(*shell)
        dtype, shape, strides = shell
        if dtype.hasobject:
            return np.ndarray(shape, dtype, strides=strides)
        if mapped := patch.blobs.mapped(record.blobs[0]):
            return np.ndarray(shape, dtype, mapped, strides=strides)
        array = np.ndarray(shape, dtype, strides=strides if record.blobs[0].size else None)
        patch.blobs.overwrite(record.blobs[0], address(array))
        return array

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        writeable, members = state
        if members is not None:
            obj.flags.writeable = True
            for index, member in zip(np.ndindex(obj.shape), members, strict=True):
                obj[index] = member
        elif old is not None and record.kind is Kind.ARRAY:
            self._overwrite(obj, record, patch)
        if obj.flags.writeable != writeable:
            obj.flags.writeable = writeable

    def _overwrite(self, obj: Any, record: Record, patch: Patching) -> None:
        if not (obj.flags.writeable or obj.flags.owndata or mappings.mapping_at(address(obj), obj.nbytes)):
            raise ValueError("its memory is read-only here")
        if is_dense(obj):
            patch.overwrite(record.blobs[0], address(obj))
        else:
            patch.at_end(lambda: np.copyto(obj, np.ndarray(obj.shape, obj.dtype, patch.blobs.private(record.blobs[0]))))

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        owner = owner_of(obj)
        if owner is not obj:
            return [(".base", owner)]
        return indexed(obj.flat) if obj.dtype.hasobject else ()


def _view(owner: Any, cls: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    if not isinstance(owner, np.ndarray):
        owner = devices.as_bytes(owner).numpy()
    if owner.flags.forc and not dtype.hasobject and 0 not in shape:
        view = np.ndarray(shape, dtype, owner, offset, strides)
    else:
        pointer = (address(owner) + offset, not owner.flags.writeable)
        layout = {"shape": shape, "strides": strides, "data": pointer, "typestr": dtype.str, "descr": dtype.descr}
        view = np.asarray(types.SimpleNamespace(base=owner, __array_interface__={"version": 3, **layout}))
    return view if cls is np.ndarray else view.view(cls)


def reduce_copy(array: Any) -> tuple[Any, ...]:
    """For an array with no identity to keep. Its bytes still go as a blob, which the receiver maps."""
    if array.dtype.hasobject:
        return _from_members, (tuple(array.ravel().tolist()), array.dtype, array.shape)
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    dense = np.asarray(array, order=order)
    data = mappings.at(address(dense), dense.nbytes, dense) if dense.nbytes else b""
    return _from_buffer, (pickle.PickleBuffer(data), array.dtype, array.shape, order)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    return np.ndarray(shape, dtype, data if len(data) else None, order=order)


def _from_members(members: tuple[Any, ...], dtype: Any, shape: Any) -> Any:
    return np.fromiter(members, dtype, len(members)).reshape(shape)


def reduce_dtype(dtype: Any) -> tuple[Any, ...]:
    simple = dtype.isbuiltin == 1 or dtype.kind in "SUmM"
    return (np.dtype, (dtype.str,)) if simple and not dtype.metadata else (pickle.loads, (pickle.dumps(dtype),))


ARRAY = _Arrays()

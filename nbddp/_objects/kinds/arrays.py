"""NumPy arrays. Runs wherever they are scanned or patched.

One that owns its memory carries the bytes, and a view refers to its owner, so views stay views.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from nbddp._objects.buffers import devices, mappings
from nbddp._objects.kinds import subclasses
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning, as_dict, indexed, items_of
from nbddp._objects.kinds.instances import Objects
from nbddp._protocol.records import Kind, Record


def is_plain(cls: type) -> bool:
    """Whether it is a class of arrays that are no more than their elements and their attributes."""
    if cls is np.ndarray or cls is np.memmap or not issubclass(cls, np.ndarray) or issubclass(cls, np.memmap):
        return cls is np.ndarray or cls is np.memmap
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    owners = (base for base in cls.__mro__ if any(hook in vars(base) for hook in hooks))
    return all(base in (object, np.ndarray) or base.__name__ == "MaskedArray" for base in owners)


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def is_dense(array: Any) -> bool:
    """Whether its elements fill one run of memory, in any order of axes."""
    return bool(array.flags.forc or np.asarray(array).transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous)


def owner_of(array: Any) -> Any:
    """The outermost array or torch storage whose memory this array uses; it may be the array itself."""
    torch = sys.modules.get("torch")
    owner, link = array, array
    while link is not None:
        if torch and isinstance(link, torch.Tensor):
            return link.untyped_storage()
        if is_plain(type(link)) and is_dense(link):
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
    def takes(self, cls: type) -> bool:
        return is_plain(cls)

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        owner = owner_of(obj)
        if owner is not obj:
            offset = address(obj) - (address(owner) if isinstance(owner, np.ndarray) else owner.data_ptr())
            shell: tuple[Any, ...] = (owner, type(obj), obj.dtype, obj.shape, obj.strides, offset if obj.size else 0)
            return Parts(Kind.VIEW, shell, self.state_of(obj))
        if file := _file_of(obj):
            return Parts(Kind.VIEW, (None, file), self.state_of(obj))
        cls = np.ndarray if type(obj) is np.memmap else type(obj)
        if obj.dtype.hasobject:
            shell = (cls, obj.dtype, obj.shape, obj.strides if is_dense(obj) else None)
            return Parts(Kind.ARRAY, shell, self.state_of(obj))
        dense = obj if is_dense(obj) else np.ascontiguousarray(obj)
        content = scan.host_memory(address(dense), dense.nbytes, dense)
        return Parts(Kind.ARRAY, (cls, obj.dtype, obj.shape, dense.strides), self.state_of(obj), content=content)

    def state_of(self, obj: Any) -> Any:
        has_members = obj.dtype.hasobject and owner_of(obj) is obj
        own = None if type(obj) in (np.ndarray, np.memmap) else items_of(subclasses.fields(obj))
        return obj.flags.writeable, tuple(np.asarray(obj).ravel().tolist()) if has_members else None, own

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        if record.kind is Kind.VIEW:
            return np.memmap(*shell[1]) if shell[0] is None else _view(*shell)
        cls, dtype, shape, strides = shell
        if dtype.hasobject:
            return np.ndarray.__new__(cls, shape, dtype, strides=strides)
        if mapped := patch.blobs.mapped(record.blobs[0]):
            return np.ndarray.__new__(cls, shape, dtype, mapped, strides=strides)
        array = np.ndarray.__new__(cls, shape, dtype, strides=strides if record.blobs[0].size else None)
        patch.blobs.overwrite(record.blobs[0], address(array))
        return array

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        writeable, members, own = state
        if own is not None:
            subclasses.put_fields(obj, as_dict(own), subclasses.fields(obj))
        if members is not None:
            obj.flags.writeable = True
            elements = np.asarray(obj)
            for index, member in zip(np.ndindex(obj.shape), members, strict=True):
                elements[index] = member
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
        yield from ((f".{name}", value) for name, value in subclasses.fields(obj).items())
        if (owner := owner_of(obj)) is not obj:
            yield ".base", owner
        elif obj.dtype.hasobject:
            yield from indexed(np.asarray(obj).flat)


def _view(owner: Any, cls: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    if not isinstance(owner, np.ndarray):
        owner = devices.as_bytes(owner).numpy()
    if owner.flags.forc and not dtype.hasobject and 0 not in shape:
        view = np.ndarray(shape, dtype, owner, offset, strides)
    else:
        pointer = (address(owner) + offset, not owner.flags.writeable)
        layout = {"shape": shape, "strides": strides, "data": pointer, "typestr": dtype.str, "descr": dtype.descr}
        view = np.asarray(types.SimpleNamespace(base=owner, __array_interface__={"version": 3, **layout}))
    return view if cls is np.ndarray else view.view(type=cls)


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


class _Archives(Objects):
    """What `np.load` gives for a `.npz` file. It goes by reference, as a memory-mapped array does, while it can."""

    def reduced(self, obj: Any) -> Any:
        if obj.zip is None:  # it has been closed
            return super().reduced(obj)
        file, options = obj.zip.fp, (obj.allow_pickle, tuple((obj.pickle_kwargs or {}).items()), obj.max_header_size)
        if isinstance(file, io.BytesIO):
            return _open_archive, (file.getvalue(), *options)
        opened, path = os.fstat(file.fileno()), os.path.abspath(str(file.name))
        if os.path.exists(path) and os.path.samestat(opened, os.stat(path)):
            return _open_archive, ((path, opened.st_size, opened.st_mtime_ns), *options)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _open_archive, (content[:], *options)


def _open_archive(source: Any, allow_pickle: bool, options: Any, most: int) -> Any:
    """A path comes with the file's size and time, so that an archive which was written again is opened again."""
    file = io.BytesIO(source) if isinstance(source, bytes) else open(source[0], "rb")  # noqa: SIM115
    return np.lib.npyio.NpzFile(file, True, allow_pickle, dict(options), max_header_size=most)


ARRAY, ARCHIVE = _Arrays(), _Archives()

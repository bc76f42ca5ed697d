"""`nbddp.share`: data in a form that the notebook, the ranks and their loader workers all read from one copy.

Runs in any process. Saved files name `Records` and its attributes, so those must stay as they are.
"""

from __future__ import annotations

import io
import operator
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nbddp._errors import NbddpError
from nbddp._objects.buffers import blobs, devices, mappings
from nbddp._objects.kinds import arrays
from nbddp._objects.origins import is_importable
from nbddp._resources import free_memory, in_words


def share(data: Any) -> Any:
    """A shared-memory form of a tensor, an array or a list of records.

    Rebind the name, as in `data = nbddp.share(data)`, and the notebook's own copy is freed. A tensor or an array
    stays writable; a write is private to the process that makes it until a cell ends, as for any other variable.
    A list becomes a read-only sequence, which unpickles a record each time that it is asked for one.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        if data.layout is not torch.strided or data.is_quantized or data.requires_grad:
            raise NbddpError("share() takes dense tensors that need no gradient. Pass data.detach().to_dense().")
        flat = data.resolve_conj().cpu().contiguous().reshape(-1)
        if not flat.numel():
            return data
        return devices.tensor_over(_mapped(flat.data_ptr(), flat.nbytes, flat), data.dtype, data.shape)
    if isinstance(data, np.memmap | Records):
        return data
    if type(data) is np.ndarray and not data.dtype.hasobject:
        dense = data if arrays.is_dense(data) else np.ascontiguousarray(data)
        if not dense.nbytes:
            return data
        mapped = _mapped(arrays.address(dense), dense.nbytes, dense)
        return np.ndarray(dense.shape, dense.dtype, mapped, strides=dense.strides)
    if isinstance(data, list | tuple) or type(data) is np.ndarray:
        return Records(data)
    raise NbddpError(f"share() takes a tensor, an array or a list of records, not a {type(data).__name__}.")


def _mapped(address: int, size: int, owner: Any) -> memoryview:
    if size > (free := free_memory()):
        raise NbddpError(f"share() needs {in_words(size)} for a moment, and only {in_words(free)} of memory is free.")
    source = blobs.from_memory(address, size, owner)
    file = blobs.write_segments([source], 0)[1][0]
    return mappings.map_private(file, 0, mappings.Mapping(size, source.blob.digest, file))


class Records(Sequence[Any]):
    """Records pickled into one array. Reading a Python object writes its reference count, which copies its page."""

    def __init__(self, records: Iterable[Any]) -> None:
        file, ends = io.BytesIO(), [0]
        pickler = _Packer(file, 5)
        pickler.code = {}
        for index, record in enumerate(records):
            try:
                pickler.dump(record)
            except Exception as error:
                raise NbddpError(f"share() cannot pickle record {index}: {error}") from None
            pickler.clear_memo()
            ends.append(file.tell())
        self._data = share(np.frombuffer(file.getbuffer(), np.uint8))
        self._ends = share(np.array(ends, np.int64))
        #: The notebook's classes, kept outside the pickles so that they travel as everywhere else.
        self._code = tuple(pickler.code)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[operator.index(index)]
        data = self._data[self._ends[position] : self._ends[position + 1]].data
        if not self._code:
            return pickle.loads(data)
        unpickler = _Unpacker(io.BytesIO(data))
        unpickler.code = self._code
        return unpickler.load()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self):,} shared records, {in_words(self._data.nbytes)}>"


def _notebook_code(index: int) -> Any:
    raise NotImplementedError("_Unpacker stands in for this")


class _Packer(pickle.Pickler):
    code: dict[Any, int]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ != "builtins" and not is_importable(obj):
            return _notebook_code, (self.code.setdefault(obj, len(self.code)),)
        if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None):  # pickle would take a view's whole storage
            from nbddp._objects.kinds import tensors

            make, (data, *rest) = tensors.reduce_copy(obj)
            return make, (bytearray(data), *rest)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    code: tuple[Any, ...]

    def find_class(self, module: str, name: str) -> Any:
        return self.code.__getitem__ if name == _notebook_code.__name__ else super().find_class(module, name)

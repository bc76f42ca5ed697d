"""Pickling between an exported script's processes, which each have their own copy of the notebook's code."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle
import torch
import xxhash

from nbddp._export.runtime import shapes
from nbddp._export.runtime.shapes import is_of_notebook
from nbddp._objects.buffers import mappings

#: Gives an object's token if the other side has the object already, else None.
Refer = Callable[[Any], "int | None"]


def definitions(namespace: dict[str, Any]) -> set[tuple[str, str]]:
    """The notebook's functions and classes, in a form that is equal where two ranks ran the same definition."""
    return {(name, _outline(value)) for name, value in namespace.items() if is_of_notebook(value)}


def _outline(definition: Any) -> str:
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    lines = [member.__code__.co_firstlineno for member in members if type(member) is types.FunctionType]
    return f"{definition.__qualname__}{lines}"


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, namespace: dict[str, Any], common: Collection[str], refer: Refer) -> None:
        super().__init__(file, protocol=5)
        self._namespace, self._common, self._refer = namespace, common, refer

    def persistent_id(self, obj: Any) -> Any:
        if (token := self._refer(obj)) is not None:
            return "token", token
        if obj is self._namespace:
            return "namespace", None
        if is_of_notebook(obj) and obj.__name__ in self._common and self._namespace[obj.__name__] is obj:
            return "global", obj.__name__
        return ("device", None) if type(obj) is torch.device and obj.type == "cuda" else None

    def reducer_override(self, obj: Any) -> Any:
        if reduced := _reduce_tensor(obj):
            return reduced
        if type(obj) is types.FunctionType and obj.__globals__ is self._namespace:
            # cloudpickle would give the function a private copy of its globals.
            self.globals_ref[id(self._namespace)] = {}
            make, (code, _, *rest), (attributes, slots), *tail = super().reducer_override(obj)
            return make, (code, self._namespace, *rest), (attributes, slots | {"__globals__": {}}), *tail
        return super().reducer_override(obj)


class _Hasher(_Packer):
    def persistent_id(self, obj: Any) -> Any:
        # A class that goes by value carries a random id.
        if isinstance(obj, type) and is_of_notebook(obj) and self._refer(obj) is None:
            return "class", obj.__qualname__
        return super().persistent_id(obj)


class _BulkHasher(pickle.Pickler):
    """Without `persistent_id`, which is called for every number and string, plain data takes a tenth of the time."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and is_of_notebook(obj):
            return str, (obj.__qualname__,)
        return _reduce_tensor(obj) or NotImplemented


def _reduce_tensor(obj: Any) -> tuple[Any, ...] | None:
    """Plain pickle would take a view's whole storage, and give different bytes for equal tensors."""
    if type(obj) is not torch.Tensor or obj.layout is not torch.strided or obj.is_quantized or obj.is_meta:
        return None
    flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    # Not `.numpy()`, after which the storage can never be resized.
    data = pickle.PickleBuffer(mappings.at(flat.data_ptr(), flat.nbytes, flat)) if flat.numel() else b""
    return _tensor, (data, obj.dtype, tuple(obj.shape), obj.device, obj.requires_grad and obj.is_leaf)


def _tensor(data: Any, dtype: torch.dtype, shape: Any, device: torch.device, requires_grad: bool) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype).clone() if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.reshape(shape).to(device).requires_grad_(requires_grad)


class Packing:
    """`common` names the definitions that every rank has. The others go by value."""

    def __init__(self, namespace: dict[str, Any], device: torch.device, common: Collection[str] = ()) -> None:
        self._namespace, self._device, self._common = namespace, device, common

    def dumps(self, value: Any, refer: Refer = lambda obj: None) -> bytes:
        file = io.BytesIO()
        _Packer(file, self._namespace, self._common, refer).dump(value)
        return file.getvalue()

    def digest(self, value: Any, refer: Refer, *, flat: bool = False) -> bytes:
        """`flat` is for a value without cycles; its digest then ignores which equal strings are the same object."""
        hasher = xxhash.xxh3_128()
        pickler = _Hasher(types.SimpleNamespace(write=hasher.update), self._namespace, self._common, refer)
        pickler.fast = flat
        pickler.dump(value)
        return hasher.digest()

    def bulk_digest(self, container: Any, refer: Refer) -> bytes:
        hasher = xxhash.xxh3_128()
        try:
            _BulkHasher(types.SimpleNamespace(write=hasher.update), 5).dump(container)
        except Exception:  # it holds code, or something that can only go by its token
            return self.digest(shapes.children(container, shapes.shape_of(container)), refer)
        return hasher.digest()

    def loads(self, data: bytes, find: Callable[[int], Any] = lambda token: None) -> Any:
        namespace, device = self._namespace, self._device

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, key = reference
                if kind in ("token", "global"):
                    return find(key) if kind == "token" else namespace[key]
                return namespace if kind == "namespace" else device

        return Unpacker(io.BytesIO(data)).load()

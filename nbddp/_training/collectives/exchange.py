"""The one way in which the helpers pass Python values between ranks. In a world of one it does nothing.

Every exchange opens with the same fixed-size collective, and names its caller. So ranks that call different
helpers, and a value that one rank cannot send, end in the same error on every rank, not in a hang or an abort.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from nbddp._errors import NbddpError
from nbddp._training import pytrees, world
from nbddp._training.guards.evidence import OWN_LOSS

T = TypeVar("T")

_SLOT = 6 * 1024  # metrics and a generator's state fit, and need no second round
_HEADER = struct.Struct("<qq?24s")  # the payload's length, its GPU part's, whether it is a complaint, the caller
_ALIGNMENT = 16  # of the widest dtype

_refusal = ""  # why no other rank will come, inside `refusing`


def exchange(caller: str, value: T) -> list[T]:
    """Every rank's value, in rank order. This rank's is the object itself; the others' tensors have no graph."""
    size, me = world.world_size(), world.rank()
    if size == 1:
        return [value]
    if _refusal:
        raise NbddpError(f"{caller} needs every rank, but {_refusal}")
    group, room = world.cpu_group(), _SLOT - _HEADER.size
    try:
        payload, on_gpu = _dumps(value)
        failed = False
    except Exception as error:  # a __reduce__ may raise anything; every rank raises it below
        payload, on_gpu = f"{type(error).__name__}: {error}".encode(errors="replace"), _GpuTensors()
        failed = True

    opening = _HEADER.pack(len(payload), on_gpu.size, failed, caller.encode())
    if len(payload) <= room:
        opening += payload
    slots = torch.empty(size, _SLOT, dtype=torch.uint8, device="cpu")
    dist.all_gather(list(slots), _as_tensor(opening.ljust(_SLOT)), group=group)
    rows = slots.numpy()
    headers = [_HEADER.unpack_from(row.data) for row in rows]
    callers = [name.rstrip(b"\0").decode(errors="replace") for *_, name in headers]
    if len(set(callers)) > 1:
        raise NbddpError(
            f"The ranks are in different helpers ({by_rank(callers)}). All must call them in one order. {OWN_LOSS}"
        )

    payloads = []
    for rank, (length, *_) in enumerate(headers):
        if length <= room:
            payloads.append(rows[rank, _HEADER.size : _HEADER.size + length].data)
        else:
            whole = _as_tensor(payload) if rank == me else torch.empty(length, dtype=torch.uint8, device="cpu")
            dist.broadcast(whole, rank, group=group)
            payloads.append(whole.numpy().data)
    for rank, (_, _, failed, _) in enumerate(headers):
        if failed:
            raise TypeError(
                f"{caller} cannot send rank {rank}'s value ({bytes(payloads[rank]).decode()}). "
                "Pass tensors, arrays and other values that can be pickled."
            )
    gpu_bytes = on_gpu.exchange([gpu_size for _, gpu_size, _, _ in headers])
    return [value if rank == me else _loads(sent, gpu_bytes[rank]) for rank, sent in enumerate(payloads)]


def agreed(caller: str, check: Callable[[], T]) -> list[T]:
    """Every rank's result of `check`. If it raises on any rank, the lowest one's error is raised on all."""
    result = complaint = cause = None
    try:
        result = check()
    except Exception as error:  # every rank raises it below
        cause = error
        usual = type(error) in (TypeError, ValueError)
        complaint = (type(error), str(error)) if usual else (RuntimeError, f"{type(error).__name__}: {error}")
    outcomes = exchange(caller, (complaint, result))
    complaints = [complaint for complaint, _ in outcomes]
    for rank, complaint in enumerate(complaints):
        if complaint is not None:
            kind, text = complaint
            everywhere = all(other == complaint for other in complaints)
            where = "" if everywhere else f", on rank {rank}"
            raise kind(f"{caller}{where}: {text}") from (cause if kind is RuntimeError else None)
    return [result for _, result in outcomes]  # type: ignore[misc]


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Inside the block an exchange is an error: the other ranks are known not to be coming."""
    global _refusal
    before, _refusal = _refusal, reason
    try:
        yield
    finally:
        _refusal = before


def by_rank(descriptions: Sequence[object], ranks: Sequence[int] | None = None) -> str:
    """Such as "ranks 0, 2: a list; rank 1: a dict"."""
    groups: dict[str, list[str]] = {}
    for rank, description in zip(ranks or range(len(descriptions)), descriptions, strict=True):
        groups.setdefault(str(description), []).append(str(rank))
    return "; ".join(f"rank{'s' * (len(who) > 1)} {', '.join(who)}: {what}" for what, who in groups.items())


def group_for(tensor: torch.Tensor) -> dist.ProcessGroup | None:
    """The group of all ranks that can carry this tensor."""
    return world.cpu_group() if tensor.device.type == "cpu" else None


def is_dataset(value: Any) -> bool:
    """Whether it is one of Hugging Face's."""
    return isinstance(value, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _GpuTensors:
    """A value's GPU tensors. They go from GPU to GPU in one NCCL call, which the host does not wait for."""

    def __init__(self) -> None:
        self.size = 0
        self._tensors: list[tuple[int, torch.Tensor]] = []

    def take(self, obj: Any) -> tuple[Any, ...] | None:
        """How to pickle a tensor that goes this way."""
        if type(obj) not in (torch.Tensor, torch.nn.Parameter) or not obj.is_cuda or not obj.numel():
            return None
        if obj.layout != torch.strided or obj.is_quantized or obj.is_nested or "nccl" not in dist.get_backend():
            return None
        start = self.size
        self._tensors.append((start, obj))
        self.size += obj.nbytes + -obj.nbytes % _ALIGNMENT
        return _rebuild_gpu_tensor, (start, obj.dtype, tuple(obj.shape), obj.requires_grad and torch.is_grad_enabled())

    def exchange(self, sizes: list[int]) -> Sequence[torch.Tensor | None]:
        """Each rank's, as bytes."""
        if not any(sizes):
            return [None] * len(sizes)
        rows = list(torch.empty(len(sizes), max(sizes), dtype=torch.uint8, device=world.device()))
        own = torch.empty_like(rows[0])
        for start, tensor in self._tensors:
            _within(own, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
        dist.all_gather(rows, own)
        return rows


def _within(data: torch.Tensor, start: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _rebuild_gpu_tensor(
    on_gpu: torch.Tensor, start: int, dtype: torch.dtype, shape: Any, in_graph: bool
) -> torch.Tensor:
    return _within(on_gpu, start, dtype, shape).clone().requires_grad_(in_graph)


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickling sends a view's whole storage, refuses a graph, and lands on the sender's GPU."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    if tensor.layout != torch.strided:
        return _rebuild_tensor, (pickle.dumps(tensor.detach().cpu()), None, None, not tensor.is_cpu, False)
    in_graph = tensor.requires_grad and torch.is_grad_enabled()
    return _rebuild_tensor, (pytrees.raw_bytes(tensor), tensor.dtype, tuple(tensor.shape), not tensor.is_cpu, in_graph)


def _rebuild_tensor(data: Any, dtype: torch.dtype | None, shape: Any, on_device: bool, in_graph: bool) -> torch.Tensor:
    if dtype is None:
        tensor: torch.Tensor = pickle.loads(data)
    elif len(data) == 0:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.from_numpy(np.require(data, requirements="W")).view(dtype).reshape(shape)
    return (tensor.to(world.device()) if on_device else tensor).requires_grad_(in_graph)


def _reduce_dataset(dataset: Any) -> Any:
    """Its own pickle names cache files, which another machine lacks, and which may go when their rank does."""
    rows = dataset.with_format("arrow")[:].combine_chunks()
    return _rebuild_dataset, (type(dataset), rows, dataset.info, dataset.split, dataset.format)


def _rebuild_dataset(cls: Any, rows: Any, info: Any, split: Any, shown: dict[str, Any]) -> Any:
    dataset = cls(rows, info, split)
    dataset.set_format(shown["type"], shown["columns"], shown["output_all_columns"], **shown["format_kwargs"])
    return dataset


def _reduce(obj: Any) -> Any:
    return _reduce_dataset(obj) if is_dataset(obj) else _reduce_tensor(obj)


class _ByName(pickle.Pickler):
    on_gpu: _GpuTensors

    def reducer_override(self, obj: Any) -> Any:
        return self.on_gpu.take(obj) or _reduce(obj)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    on_gpu: _GpuTensors

    def reducer_override(self, obj: Any) -> Any:
        reduced = self.on_gpu.take(obj) or _reduce(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _dumps(value: Any) -> tuple[bytes, _GpuTensors]:
    def dump(cls: Any) -> tuple[bytes, _GpuTensors]:
        pickler = cls(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.on_gpu = _GpuTensors()
        pickler.dump(value)
        return stream.getvalue(), pickler.on_gpu

    # By name wherever that works, so that an instance arrives as one of the receiver's own class.
    try:
        return dump(_ByName)
    except (pickle.PicklingError, AttributeError):
        return dump(_ByValue)


class _Unpickler(pickle.Unpickler):
    """Hands the sender's GPU bytes to each tensor that is among them."""

    on_gpu: Any

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self.on_gpu) if found is _rebuild_gpu_tensor else found


def _loads(data: memoryview, on_gpu: torch.Tensor | None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.on_gpu = on_gpu
    return unpickler.load()

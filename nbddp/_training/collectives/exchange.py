"""The one way in which the helpers pass Python values between ranks.

Every exchange opens with the same fixed-size collective, and names its caller. So ranks that call different
helpers, and a value that one rank cannot send, end in the same error on every rank, not in a hang or an abort.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from nbddp._errors import NbddpError
from nbddp._training import pytrees, world

T = TypeVar("T")

_SLOT = 6 * 1024  # metrics and a generator's state fit, and need no second round
_HEADER = struct.Struct("<qq?24s")  # the payload's length, its GPU part's, whether it is a complaint, the caller
_ALIGNMENT = 16  # of the widest dtype

_refusal = ""


def exchange(caller: str, value: T) -> list[T]:
    """Every rank's value, in rank order. This rank's is the object itself; the others' tensors have no graph."""
    size, me = world.world_size(), world.rank()
    if size == 1:
        return [value]
    if _refusal:
        raise NbddpError(f"{caller} needs every rank, but {_refusal}")
    group, room = world.cpu_group(), _SLOT - _HEADER.size
    try:
        payload, cargo, failed = *_dumps(value), False
    except Exception as error:  # a __reduce__ may raise anything
        payload, cargo, failed = f"{type(error).__name__}: {error}".encode(errors="replace"), _Cargo(), True

    opening = _HEADER.pack(len(payload), cargo.size, failed, caller.encode()) + payload * (len(payload) <= room)
    slots = torch.empty(size, _SLOT, dtype=torch.uint8, device="cpu")
    dist.all_gather(list(slots), _as_tensor(opening.ljust(_SLOT)), group=group)
    rows = slots.numpy()
    headers = [_HEADER.unpack_from(row.data) for row in rows]
    callers = [name.rstrip(b"\0").decode(errors="replace") for *_, name in headers]
    if len(set(callers)) > 1:
        raise NbddpError(f"The ranks are in different helpers ({by_rank(callers)}). All must call them in one order.")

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
    on_gpu = cargo.exchange([header[1] for header in headers])
    return [value if rank == me else _loads(sent, on_gpu[rank]) for rank, sent in enumerate(payloads)]


def agreed(caller: str, check: Callable[[], T]) -> list[T]:
    """Every rank's result of `check`. If it raises on any rank, the lowest one's error is raised on all."""
    result = complaint = cause = None
    try:
        result = check()
    except Exception as error:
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


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _Cargo:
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
        return _unloaded, (start, obj.dtype, tuple(obj.shape), obj.requires_grad and torch.is_grad_enabled())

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


def _unloaded(cargo: torch.Tensor, start: int, dtype: torch.dtype, shape: Any, in_graph: bool) -> torch.Tensor:
    return _within(cargo, start, dtype, shape).clone().requires_grad_(in_graph)


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickling sends a view's whole storage, refuses a graph, and lands on the sender's GPU."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    if tensor.layout != torch.strided:
        return _landed, (pickle.dumps(tensor.detach().cpu()), None, None, not tensor.is_cpu, False)
    in_graph = tensor.requires_grad and torch.is_grad_enabled()
    return _landed, (pytrees.raw_bytes(tensor), tensor.dtype, tuple(tensor.shape), not tensor.is_cpu, in_graph)


def _landed(data: Any, dtype: torch.dtype | None, shape: Any, on_device: bool, in_graph: bool) -> torch.Tensor:
    if dtype is None:
        tensor: torch.Tensor = pickle.loads(data)
    elif len(data) == 0:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.from_numpy(np.require(data, requirements="W")).view(dtype).reshape(shape)
    return (tensor.to(world.device()) if on_device else tensor).requires_grad_(in_graph)


class _ByName(pickle.Pickler):
    cargo: _Cargo

    def reducer_override(self, obj: Any) -> Any:
        return self.cargo.take(obj) or _reduce_tensor(obj)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    cargo: _Cargo

    def reducer_override(self, obj: Any) -> Any:
        reduced = self.cargo.take(obj) or _reduce_tensor(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _dumps(value: Any) -> tuple[bytes, _Cargo]:
    def dump(cls: Any) -> tuple[bytes, _Cargo]:
        pickler = cls(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.cargo = _Cargo()
        pickler.dump(value)
        return stream.getvalue(), pickler.cargo

    # By name wherever that works, so that an instance arrives as one of the receiver's own class.
    try:
        return dump(_ByName)
    except (pickle.PicklingError, AttributeError):
        return dump(_ByValue)


class _Unpacking(pickle.Unpickler):
    cargo: Any

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self.cargo) if found is _unloaded else found


def _loads(data: memoryview, cargo: torch.Tensor | None) -> Any:
    unpickler = _Unpacking(io.BytesIO(data))
    unpickler.cargo = cargo
    return unpickler.load()

"""The one way in which the helpers pass Python values between ranks.

Every exchange opens with the same fixed-size collective, and names its caller. So ranks that call different
helpers, and a value that one rank cannot send, end in the same error on every rank, not in a hang or an abort.
"""

from __future__ import annotations

import io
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
from nbddp._training import nested, world

T = TypeVar("T")

_SLOT = 6 * 1024  # metrics and a generator's state fit, and need no second round
_HEADER = struct.Struct("<q?24s")  # the payload's length, whether it is a complaint, the caller

_refusal = ""


def exchange(caller: str, value: T) -> list[T]:
    """Every rank's value, in rank order. This rank's is the object itself; the others' tensors have no graph."""
    size, me = world.world_size(), world.rank()
    if size == 1:
        return [value]
    if _refusal:
        raise NbddpError(f"{caller} needs every rank, but {_refusal}")
    try:
        payload, failed = _dumps(value), False
    except Exception as error:  # a __reduce__ may raise anything
        payload, failed = f"{type(error).__name__}: {error}".encode(errors="replace"), True

    group, room = world.cpu_group(), _SLOT - _HEADER.size
    opening = _HEADER.pack(len(payload), failed, caller.encode()) + (payload if len(payload) <= room else b"")
    slots = torch.empty(size, _SLOT, dtype=torch.uint8, device="cpu")
    dist.all_gather(list(slots), _as_tensor(opening.ljust(_SLOT)), group=group)
    rows = slots.numpy()
    headers = [_HEADER.unpack_from(row.data) for row in rows]
    callers = [name.rstrip(b"\0").decode(errors="replace") for _, _, name in headers]
    if len(set(callers)) > 1:
        raise NbddpError(f"The ranks are in different helpers ({by_rank(callers)}). All must call them in one order.")

    payloads = []
    for rank, (length, _, _) in enumerate(headers):
        if length <= room:
            payloads.append(rows[rank, _HEADER.size : _HEADER.size + length].data)
        else:
            whole = _as_tensor(payload) if rank == me else torch.empty(length, dtype=torch.uint8, device="cpu")
            dist.broadcast(whole, rank, group=group)
            payloads.append(whole.numpy().data)
    for rank, (_, failed, _) in enumerate(headers):
        if failed:
            raise TypeError(
                f"{caller} cannot send rank {rank}'s value ({bytes(payloads[rank]).decode()}). "
                "Pass tensors, arrays and other values that can be pickled."
            )
    return [value if rank == me else pickle.loads(sent) for rank, sent in enumerate(payloads)]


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


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickling sends a view's whole storage, refuses a graph, and lands on the sender's GPU."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    if tensor.layout != torch.strided:
        return _landed, (pickle.dumps(tensor.detach().cpu()), None, None, not tensor.is_cpu, False)
    in_graph = tensor.requires_grad and torch.is_grad_enabled()
    return _landed, (nested.raw_bytes(tensor), tensor.dtype, tuple(tensor.shape), not tensor.is_cpu, in_graph)


def _landed(data: Any, dtype: torch.dtype | None, shape: Any, on_device: bool, in_graph: bool) -> torch.Tensor:
    if dtype is None:
        tensor: torch.Tensor = pickle.loads(data)
    elif len(data) == 0:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.from_numpy(np.require(data, requirements="W")).view(dtype).reshape(shape)
    return (tensor.to(world.device()) if on_device else tensor).requires_grad_(in_graph)


class _ByName(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        reduced = _reduce_tensor(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _dumps(value: Any) -> bytes:
    # By name wherever that works, so that an instance arrives as one of the receiver's own class.
    try:
        _ByName(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError):
        _ByValue(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()

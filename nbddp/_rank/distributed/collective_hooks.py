"""A hook just before each collective, which costs nothing until it is wanted.

Stopping uses it to pause all ranks at the same point, and `--strict` to compare their calls. It is put on
`ProcessGroup`'s methods, so it sees a call however the user imported the function.
"""

from __future__ import annotations

import contextlib
import json
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.patching import around
from nbddp._compat.pytorch import flight_recorder
from nbddp._errors import NbddpError
from nbddp._rank.interrupts import is_updating

_PREFIXES = ("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "reduce", "_reduce")
_METHODS = [
    *(name for name in vars(dist.ProcessGroup) if name.startswith(_PREFIXES)),
    *("barrier", "broadcast", "gather", "scatter"),
]
_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
#: The operation and the peer's global rank of the latest send or receive, of which gloo keeps no record.
last_exchange: list[tuple[str, str, int | None]] = []

Hook = TypeVar("Hook", bound=Callable[[str, Any, tuple[Any, ...]], None])


class CollectiveMismatch(NbddpError):
    pass


@contextlib.contextmanager
def before_collectives(hook: Hook) -> Iterator[Hook]:
    """Call `hook(operation, group, arguments)` on the main thread. A DDP forward counts, with no group."""
    places = [(dist.ProcessGroup, name) for name in _METHODS] + [(DistributedDataParallel, "_pre_forward")]
    originals = [(cls, name, vars(cls)[name], getattr(cls, name)) for cls, name in places]

    def hooked(name: str, method: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is threading.main_thread():
                hook(_NAMES.get(name, name.lstrip("_")), None if name == "_pre_forward" else self, args)
            return method(self, *args, **kwargs)

        return call

    for cls, name, _, method in originals:
        setattr(cls, name, hooked(name, method))
    try:
        yield hook
    finally:
        for cls, name, original, _ in originals:
            setattr(cls, name, original)


def watch_exchanges() -> None:
    def watched(operation: str, method: Any, has_peer: bool) -> Any:
        def call(self: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            members = list(dist.distributed_c10d._world.pg_group_ranks.get(self, ()))
            peer = members[args[0]] if has_peer and args and 0 <= args[0] < len(members) else None
            last_exchange[:] = [(operation, self.group_name, peer)]
            return method(self, tensors, *args, **kwargs)

        return call

    group: Any = dist.ProcessGroup
    group.send, group.recv = watched("send", group.send, True), watched("recv", flight_recorder.plain_recv, True)
    group.recv_anysource = watched("recv", group.recv_anysource, False)


def watch_roots() -> None:
    """For NCCL, which takes ranks that disagree on a root without a word."""

    def watched(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and hasattr(args[-1], "rootRank") and any(tensor.is_cuda for tensor in _tensors(args)):
            flight_recorder.note_root(self, args[-1].rootRank)
        return original(self, *args, **kwargs)

    for name in flight_recorder.ROOTED:
        around(dist.ProcessGroup, name, watched)


def meet_members(store: Any, name: str, members: list[int]) -> None:
    """Before NCCL connects a new group: nothing could free a rank that waits there. The probe looks for this frame."""
    keys = {member: f"meeting/{name}/{member}" for member in members}
    store.set(keys[dist.get_rank()], b"")
    store.wait(list(keys.values()))


class Pause:
    """Holds the main thread before its next collective, until the kernel says to go on or to stop."""

    def __init__(self) -> None:
        self._verdicts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.paused = self.over = False

    def __call__(self, operation: str, group: Any, args: tuple[Any, ...]) -> None:
        if not self.over and not is_updating(sys._getframe()):  # as ZeRO's step is, when it hands its share round
            self.paused = True
            if self._verdicts.get():
                raise KeyboardInterrupt

    def release(self, action: str) -> None:
        self.over = action != "go"  # the user's handlers may use collectives
        if self.paused and action in ("go", "stop"):
            self.paused = False
            self._verdicts.put(action == "stop")


class Strict:
    """Compares each collective with the other ranks' through the store, before it starts."""

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._counts: dict[str, int] = {}

    def __call__(self, operation: str, group: Any, args: tuple[Any, ...]) -> None:
        if group is None:  # DDP's reducer calls its collectives from C++; a step with gradients stands for them
            if not torch.is_grad_enabled():
                return
            operation, group, args = "the forward pass of a DDP model", dist.group.WORLD, ()
        members = dist.get_process_group_ranks(group)
        turn = self._counts[group.group_name] = self._counts.get(group.group_name, 0) + 1
        store, prefix = dist.distributed_c10d._get_default_store(), f"strict/{self._cell}/{group.group_name}"
        store.set(f"{prefix}/{turn}/{dist.get_rank()}", json.dumps(_describe(operation, args)))
        calls = [json.loads(value) for value in self.wait_for_others(store, f"{prefix}/{turn}", operation, group)]
        if turn > 1:  # everyone has got past the turn before
            store.delete_key(f"{prefix}/{turn - 1}/{dist.get_rank()}")
        if len(set(calls)) > 1:
            told = "; ".join(f"rank {rank} called {call}" for rank, call in zip(members, calls, strict=True))
            raise CollectiveMismatch(f"mismatched collectives: {told}. Every rank must make the same call.")

    @staticmethod
    def wait_for_others(store: Any, prefix: str, operation: str, group: Any) -> list[bytes]:
        """The probe looks for this frame, and reads its arguments."""
        return [store.get(f"{prefix}/{rank}") for rank in dist.get_process_group_ranks(group)]


def _describe(operation: str, args: tuple[Any, ...]) -> str:
    options = args[-1] if args else None
    details = [f"root {options.rootRank}"] if hasattr(options, "rootRank") else []  # type: ignore[union-attr]
    if hasattr(options, "reduceOp"):
        details.append(str(getattr(options.reduceOp, "op", "")).rpartition(".")[2])  # type: ignore[union-attr]
    # Only the arguments that every rank must agree on: all_to_all may be uneven, and only a root has gather's list.
    shared = () if "all" in operation and "to" in operation.replace("tensor", "") else args[:1]
    shared = args[1:2] if operation == "gather" else shared
    details[:0] = (f"{tuple(t.shape)} {str(t.dtype).removeprefix('torch.')}" for t in _tensors(shared))
    return f"{operation}({', '.join(details)})"


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors(member)

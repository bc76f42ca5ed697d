"""The two things that a rank's main thread may do just before each collective. Neither costs anything until wanted.

A stop pauses all ranks at the same point, and `--strict` compares their calls. `c10d.before_collectives` calls them.
"""

from __future__ import annotations

import json
import queue
import sys
from typing import Any

import torch
import torch.distributed as dist

from nbddp._compat.pytorch.distributed import c10d
from nbddp._compat.pytorch.optim import is_updating
from nbddp._errors import NbddpError


class CollectiveMismatch(NbddpError):
    pass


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

    def __init__(self, cell: int, store: Any) -> None:
        self._cell, self._store = cell, store
        self._counts: dict[str, int] = {}

    def __call__(self, operation: str, group: Any, args: tuple[Any, ...]) -> None:
        if group is None:  # DDP's reducer calls its collectives from C++; a step with gradients stands for them
            if not torch.is_grad_enabled():
                return
            operation, group, args = "the forward pass of a DDP model", dist.group.WORLD, ()
        members = dist.get_process_group_ranks(group)
        turn = self._counts[group.group_name] = self._counts.get(group.group_name, 0) + 1
        store, prefix = self._store, f"strict/{self._cell}/{group.group_name}"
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
    """A call, by only those arguments that every rank must agree on."""
    if operation.startswith(("alltoall", "all_to_all")):  # it may be uneven
        shared: tuple[Any, ...] = ()
    elif operation == "gather":  # only the root has a list of outputs
        shared = args[1:2]
    else:
        shared = args[:1]
    details = [f"{tuple(t.shape)} {str(t.dtype).removeprefix('torch.')}" for t in c10d.tensors_in(shared)]
    options: Any = args[-1] if args else None
    if hasattr(options, "rootRank"):
        details.append(f"root {options.rootRank}")
    if hasattr(options, "reduceOp"):
        details.append(str(getattr(options.reduceOp, "op", "")).rpartition(".")[2])
    return f"{operation}({', '.join(details)})"

"""Looks at the main thread from the side: where it is, and whether it is blocked in communication.

A rank counts as waiting only when its stack has stood still between two samples and no collective has moved.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
import threading
import time
import traceback
from collections import deque
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nbddp._protocol.messages import Frame, Wait
from nbddp._worker import gate, recorder, tracebacks

_TORCH = os.path.dirname(torch.__file__)
_COMMUNICATING = (f"{_TORCH}/distributed/", f"{_TORCH}/nn/parallel/")
_MAYBE_COMMUNICATING = (f"{_TORCH}/autograd/", f"{_TORCH}/_ops.py")
_EXCHANGES = frozenset({"send", "recv", "isend", "irecv", "batch_isend_irecv"})
_MAKING_A_GROUP = frozenset({"_new_process_group_helper", "_store_based_barrier"})
_IDLE = 0.05  # of one core


class Probe:
    def __init__(self) -> None:
        self._main = threading.main_thread().ident or 0
        clock = getattr(time, "pthread_getcpuclockid", None)
        self._clock = clock(self._main) if clock else time.CLOCK_PROCESS_CPUTIME_ID
        self._position: object = None
        self._times = (0.0, 0.0, 0.0)
        self._waited: deque[bool] = deque(maxlen=24)

    def reset(self) -> None:
        self._position = None
        self._waited.clear()

    @property
    def waiting_share(self) -> float:
        return sum(self._waited) / len(self._waited) if self._waited else 0.0

    def sample(self) -> tuple[list[Frame], Wait | None]:
        top = sys._current_frames()[self._main]
        times = (time.monotonic(), time.clock_gettime(self._clock), time.process_time())
        wall, thread, process = (now - before for now, before in zip(times, self._times, strict=True))
        progress, pending = recorder.progress()
        position = (id(top), top.f_code, top.f_lasti, progress)
        still, self._position, self._times = position == self._position, position, times
        file = top.f_code.co_filename
        certain = file.startswith(_COMMUNICATING) or _is_wait_call(top.f_code, top.f_lasti)
        certain |= top.f_code is finish_collectives.__code__
        possible = pending and file.startswith(_MAYBE_COMMUNICATING)
        wait = None
        if still and dist.is_initialized():
            wait = _wait_of(top, certain or (possible and thread < wall * _IDLE), process < wall * _IDLE, pending)
        self._waited.append(certain or possible or wait is not None)
        return tracebacks.stack_of(top), wait


def finish_collectives() -> None:
    """An asynchronous collective that no other rank joins would otherwise pair up with one of the next cell's."""
    pause = 0.00005
    while recorder.progress()[1]:
        time.sleep(pause := min(pause * 2, 0.1))
        if pause < 0.001:  # the record lags a little behind the collective, and reading all of it takes milliseconds
            continue
        groups: dict[str, Any] = {name: group for group, name in c10d._world.pg_names.items()}
        pending = (o for o in recorder.operations() if o.pending and not o.point_to_point and o.group in groups)
        if not any(o.sequence <= groups[o.group]._get_sequence_number_for_group() for o in pending):
            return


def issued() -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {name: {} for name in list(c10d._world.pg_names.values())}
    for operation in recorder.operations():
        if not operation.point_to_point and operation.group in found:
            found[operation.group][operation.sequence] = operation.name
    return found


def _members(name: str) -> tuple[int, ...]:
    groups = (group for group, known in list(c10d._world.pg_names.items()) if known == name)
    return tuple(c10d._world.pg_group_ranks.get(next(groups, None), ()))  # type: ignore[arg-type]


def _wait_of(top: FrameType, blocked: bool, idle: bool, pending: bool) -> Wait | None:
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    for frame in frames[:2]:
        if frame.f_code is gate.Strict.wait_for_others.__code__:
            name = frame.f_locals["group"].group_name
            return Wait(frame.f_locals["operation"], name, _members(name), idle=idle)
    in_c10d = top.f_code.co_filename == c10d.__file__
    # From torch 2.14, the backend is made one call further in.
    if in_c10d and (making := [frame for frame in frames[:3] if frame.f_code.co_name in _MAKING_A_GROUP]):
        members = making[0].f_locals.get("global_ranks_in_group") or range(dist.get_world_size())
        return Wait("new_group", "", tuple(members), idle=idle)
    if in_c10d and top.f_code.co_name == "monitored_barrier":  # made of sends and receives, which leave no record
        name = (top.f_locals.get("group") or dist.group.WORLD).group_name  # type: ignore[union-attr]
        return Wait("monitored_barrier", name, _members(name), idle=idle)
    if not (blocked or pending):
        return None
    unfinished = [] if in_c10d and top.f_code.co_name in _EXCHANGES else [o for o in recorder.operations() if o.pending]
    # NCCL blocks the GPU's queue, and the rank then waits wherever it next needs a result.
    first = next((operation for operation in unfinished if blocked or operation.on_gpu), None)
    if first and not first.point_to_point:
        detail = _purpose(frames, first.name)
        return Wait(
            first.name, first.group, _members(first.group), first.sequence, (), detail, idle and not first.on_gpu
        )
    if gate.last_exchange and (
        first or (in_c10d and top.f_code.co_name in _EXCHANGES) or (idle and _is_wait_call(top.f_code, top.f_lasti))
    ):
        operation, group, peer = gate.last_exchange[0]
        exact = in_c10d or (first is not None and len(unfinished) == 1)
        peers = () if peer is None else (peer,)
        return Wait(operation, group, _members(group), 0, peers, "" if exact else "asynchronous", idle and not first)
    return None


@functools.lru_cache(maxsize=256)
def _is_wait_call(code: CodeType, position: int) -> bool:
    """Whether this instruction is `work.wait()`. An event's or a process's `wait` would have a Python frame on top."""
    before = [
        op for op in dis.get_instructions(code) if op.offset <= position and op.opname not in ("PRECALL", "PUSH_NULL")
    ]
    return len(before) > 1 and any(
        op.opname in ("LOAD_METHOD", "LOAD_ATTR") and op.argval == "wait" for op in before[-2:]
    )


def _purpose(frames: list[FrameType], operation: str) -> str:
    """What a collective that the user never wrote is for."""
    names = {frame.f_code.co_name for frame in frames if frame.f_code.co_filename.startswith(_TORCH)}
    in_ddp = any(frame.f_code.co_filename.startswith(_COMMUNICATING[1]) for frame in frames)
    if "backward" in names and "all_reduce" in operation:
        return "gradients"
    if in_ddp:
        return "wrapping" if "__init__" in names else "forward"
    return ""

"""Looks at a rank's main thread from the side: where it is, and whether it is blocked in communication.

A rank counts as waiting only when its stack has stood still between two samples and no collective has moved.
"""

from __future__ import annotations

import dis
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections import deque
from types import CodeType, FrameType

import torch
import torch.distributed as dist

from nbddp._compat.pytorch import cuda, wrappers
from nbddp._compat.pytorch.distributed import c10d, flight_recorder
from nbddp._protocol.messages import Frame, Wait
from nbddp._rank.distributed import collective_hooks
from nbddp._rank.frontend import tracebacks

_TORCH = os.path.dirname(torch.__file__)
_COMMUNICATING = (f"{_TORCH}/distributed/", f"{_TORCH}/nn/parallel/")
_MAYBE_COMMUNICATING = (f"{_TORCH}/autograd/", f"{_TORCH}/_ops.py")
_SYNCHRONIZING = (f"{_TORCH}/cuda/", f"{_TORCH}/accelerator/")
_EXCHANGES = frozenset({"send", "recv", "isend", "irecv", "batch_isend_irecv"})
_IDLE = 0.05  # of one core
#: Elements a second. NCCL spins while it waits, so only time tells a large collective from one that is stuck.
_SLOWEST_LINK = 1e7


class Probe:
    def __init__(self) -> None:
        self._main = threading.main_thread().ident or 0
        clock = getattr(time, "pthread_getcpuclockid", None)
        self._clock = clock(self._main) if clock else time.CLOCK_PROCESS_CPUTIME_ID
        self._position: object = None
        self._moved = 0.0
        self._times = (0.0, 0.0, 0.0)
        self._waited: deque[bool] = deque(maxlen=24)

    def reset(self) -> None:
        self._position = None
        self._waited.clear()

    @property
    def waiting_share(self) -> float:
        return sum(self._waited) / len(self._waited) if self._waited else 0.0

    def sample(self, ending: bool) -> tuple[list[Frame], Wait | None]:
        top = sys._current_frames()[self._main]
        times = (time.monotonic(), time.clock_gettime(self._clock), time.process_time())
        wall, thread, process = (now - before for now, before in zip(times, self._times, strict=True))
        progress = flight_recorder.progress()
        position = (id(top), top.f_code, top.f_lasti, progress.mark)
        still = position == self._position
        self._position, self._times = position, times
        if not still:
            self._moved = times[0]
        certain = _is_communicating(top)
        possible = progress.on_host and top.f_code.co_filename.startswith(_MAYBE_COMMUNICATING)
        wait = None
        if still and dist.is_initialized():
            blocked = certain or (possible and thread < wall * _IDLE)
            wait = _wait_on_host(top, blocked, idle=process < wall * _IDLE)
            wait = wait or _wait_on_gpu(top, times[0] - self._moved, ending)
        in_collective = certain
        if cuda.on_gpu():  # NCCL's host never waits in a collective, so where it is says nothing of which rank is late
            in_collective = progress.on_gpu or (progress.on_host and certain)
        self._waited.append(in_collective or possible or wait is not None)
        return tracebacks.stack_of(top), wait

    def gpu_is_working(self) -> bool:
        """Whether the GPU has work of its own to do, rather than nothing, or a collective to wait in."""
        if not flight_recorder.NCCL_RECORD.holds:
            return False  # the two cannot be told apart, and a stop must not wait for a collective
        if not _needs_gpu(sys._current_frames()[self._main], _SYNCHRONIZING):
            return False
        return not any(operation.pending and operation.reached for operation in flight_recorder.gpu_operations())


def finish_collectives() -> None:
    """An asynchronous collective that no other rank joins would otherwise pair up with one of the next cell's."""
    pause = 0.00005
    while flight_recorder.progress().on_host:
        pause = min(pause * 2, 0.1)
        time.sleep(pause)
        if pause < 0.001:  # the record lags a little behind the collective, and reading all of it takes milliseconds
            continue
        # An entry with a number that its group has yet to reach is from an earlier group of the same name.
        reached = {name: c10d.collectives_issued(group) or 0 for group, name in c10d.groups().items()}
        pending = (o for o in flight_recorder.operations() if o.pending and not o.point_to_point and o.group in reached)
        if not any(operation.sequence <= reached[operation.group] for operation in pending):
            return


def _is_communicating(top: FrameType) -> bool:
    code = top.f_code
    in_torch = code.co_filename.startswith(_COMMUNICATING)
    return in_torch or code is finish_collectives.__code__ or _is_wait_call(code, top.f_lasti)


def issued() -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {name: {} for name in c10d.groups().values()}
    for operation in flight_recorder.operations():
        if not operation.point_to_point and operation.group in found:
            found[operation.group][operation.sequence] = operation.call
    return found


def _members(name: str) -> tuple[int, ...]:
    return next((c10d.members(group) for group, known in c10d.groups().items() if known == name), ())


def _wait_on_host(top: FrameType, blocked: bool, idle: bool) -> Wait | None:
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    for frame in frames[:2]:
        if frame.f_code is collective_hooks.Strict.wait_for_others.__code__:
            name = frame.f_locals["group"].group_name
            return Wait(frame.f_locals["operation"], name, _members(name), idle=idle)
    if members := c10d.group_being_made(frames):
        return Wait("new_group", "", members, idle=idle)
    in_c10d = top.f_code.co_filename == c10d.SOURCE_FILE
    if in_c10d and top.f_code.co_name == "monitored_barrier":  # made of sends and receives, which leave no record
        name = (top.f_locals.get("group") or dist.group.WORLD).group_name  # type: ignore[union-attr]
        return Wait("monitored_barrier", name, _members(name), idle=idle)
    if not blocked:
        return None
    exchanging = in_c10d and top.f_code.co_name in _EXCHANGES
    unfinished = [operation for operation in flight_recorder.operations() if operation.pending]
    on_host = [operation for operation in unfinished if not operation.on_gpu and not exchanging]
    if on_host and not on_host[0].point_to_point:
        first = on_host[0]
        detail = _purpose(frames, first.name)
        return Wait(first.name, first.group, _members(first.group), first.sequence, (), detail, idle)
    awaiting = idle and _is_wait_call(top.f_code, top.f_lasti) and not unfinished
    if c10d.last_exchange and (on_host or exchanging or awaiting):
        operation, group, peer = c10d.last_exchange[0]
        exact = in_c10d or len(on_host) == 1
        peers = () if peer is None else (peer,)
        return Wait(operation, group, _members(group), 0, peers, "" if exact else "asynchronous", idle and not on_host)
    return None


def _needs_gpu(top: FrameType, waiting_files: tuple[str, ...]) -> bool:
    """An asynchronous collective holds up no other work, so a host that stands still is then doing something else."""
    waits_for_all = top.f_code.co_filename.startswith(waiting_files)
    return cuda.on_gpu() and (waits_for_all or cuda.has_queued_work())


def _wait_on_gpu(top: FrameType, seconds: float, ending: bool) -> Wait | None:
    """NCCL blocks the GPU's queue, and the host then waits wherever it next needs a result."""
    # A barrier synchronizes too. Once the cell is ending, nobody will join a collective on another stream either.
    held_up = ending or _needs_gpu(top, (*_SYNCHRONIZING, c10d.SOURCE_FILE))
    inside = [o for o in flight_recorder.gpu_operations() if o.pending and o.reached] if held_up else []
    if not inside:
        return None
    first, members = inside[0], _members(inside[0].group)
    idle = seconds > sum(map(math.prod, first.shapes)) / _SLOWEST_LINK
    if first.point_to_point:
        peers = () if first.peer is None else members[first.peer : first.peer + 1]
        exact = peers and len(inside) == 1
        return Wait(first.name, first.group, members, 0, peers, "" if exact else "asynchronous", idle)
    detail = _purpose([frame for frame, _ in traceback.walk_stack(top)], first.name)
    if not detail and first.name == "all_reduce" and wrappers.live_wrappers():
        detail = "training"  # the host has long left the call, so whether it was DDP's cannot be seen
    return Wait(first.name, first.group, members, first.sequence, (), detail, idle, first.call)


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

"""What a rank uses: CPU and memory from psutil, its GPU from NVML. Runs in the supervisor.

A figure that cannot be had is left out.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from typing import Any

import psutil

from nbddp._protocol.messages import Status

_log = logging.getLogger(__name__)

_EVERY = 0.5
#: An idle rank's own threads stay well below this share of a core, and this many bytes between two looks.
_IDLE_CPU, _IDLE_BYTES = 0.15, 4096


class Meter:
    def __init__(self, pid: int, gpu_id: str) -> None:
        self._pid, self._gpu_id = pid, gpu_id
        self._process: psutil.Process | None = None
        self._figures: dict[str, float] = {}
        self._taken = 0.0
        self._usage: tuple[float, float, int] | None = None

    def begin(self) -> None:
        self._usage = None

    def is_working(self) -> bool | None:
        """Whether it or its children have computed, read or written since the last call. None at a cell's first."""
        seconds, moved, runnable = 0.0, 0, False
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(self._pid)
            for process in (rank, *rank.children(recursive=True)):
                with contextlib.suppress(psutil.Error, AttributeError):  # not every system counts I/O
                    # One that waits for a core or for a disk adds to neither count meanwhile.
                    if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                        runnable = True
                    seconds += sum(process.cpu_times()[:4])
                    counts: Any = process.io_counters()
                    moved += counts.read_chars + counts.write_chars + counts.read_bytes
        now = time.monotonic()
        before, self._usage = self._usage, (now, seconds, moved)
        if before is None:
            return None
        then, seconds_then, moved_then = before
        return runnable or seconds - seconds_then > (now - then) * _IDLE_CPU or moved - moved_then > _IDLE_BYTES

    def fill(self, status: Status) -> None:
        if time.monotonic() - self._taken >= _EVERY:
            self._taken = time.monotonic()
            self._figures = {**self._host(), **gpu_figures(self._gpu_id)}
        for name, value in self._figures.items():
            setattr(status, name, value)

    def _host(self) -> dict[str, float]:
        try:
            first = self._process is None
            self._process = self._process or psutil.Process(self._pid)
            cpu, memory = self._process.cpu_percent(), self._process.memory_info().rss
        except psutil.Error:
            return {}
        return {"memory": memory} if first else {"memory": memory, "cpu": cpu}


def gpu_figures(gpu_id: str) -> dict[str, float]:
    """By UUID, because NVML numbers GPUs its own way and ignores CUDA_VISIBLE_DEVICES."""
    nvml = _nvml() if gpu_id else None
    figures: dict[str, float] = {}
    if nvml is None:
        return figures
    for prefix in ("GPU-", "MIG-"):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(prefix + gpu_id)
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            figures.update(gpu_memory=int(memory.used), gpu_capacity=int(memory.total))
            figures["gpu_load"] = float(nvml.nvmlDeviceGetUtilizationRates(handle).gpu)  # MIG has none
        if figures:
            break
    return figures


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no driver, or one that does not match its library
        _log.debug("NVML is not available", exc_info=True)
        return None
    return pynvml

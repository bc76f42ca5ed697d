"""The thread that tells the kernel, a few times a second, how a rank's cell is going. It sleeps between cells.

It only looks: it never waits for the GPU, and makes no CUDA call while a graph is captured.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from nbddp._compat import progress_bars
from nbddp._compat.pytorch import cuda
from nbddp._integrations.trackers import proxies
from nbddp._protocol import messages as m
from nbddp._rank.distributed import wait_probe
from nbddp._rank.frontend.console import Console
from nbddp._rank.gpu.rescue import Rescue
from nbddp._rank.interrupts import Interrupts
from nbddp._training import metrics

_log = logging.getLogger(__name__)
_EVERY = 0.2


class Heartbeat:
    def __init__(self, rank: int, console: Console, interrupts: Interrupts, rescue: Rescue) -> None:
        self._rank, self._console, self._interrupts, self._rescue = rank, console, interrupts, rescue
        self._probe = wait_probe.Probe()
        self._active = threading.Event()
        self._cell = 0
        self._sending = threading.Lock()
        self._logged = (0.0, 0)  # when, and how many steps by then
        self._rate: float | None = None
        threading.Thread(target=self._run, name="nbddp-heartbeat", daemon=True).start()

    def begin(self) -> None:
        self._active.set()

    def send_last_metrics(self) -> None:
        with self._sending:
            if points := metrics.take(wait=True):
                self._console.send(m.Status(self._console.cell, self._rank, "returning", metrics=points))
            self._send_tracked()

    def _send_tracked(self) -> None:
        if tracked := proxies.take(self._console.cell):
            self._console.send(tracked)

    @contextlib.contextmanager
    def last_metrics(self, wait: bool) -> Iterator[dict[str, list[float]]]:
        """For the block to send. No status is sent meanwhile. Without `wait`, those on a broken GPU are left."""
        with self._sending:
            yield metrics.take(wait=True) if wait else {}

    def _run(self) -> None:
        while self._active.wait():
            time.sleep(_EVERY)
            self._active.clear()  # before the look at the state, or a cell that begins just then would be slept through
            if self._console.state not in ("done", "failed"):
                self._active.set()
            try:
                with self._sending:
                    self._console.send(self._status())
                    self._send_tracked()
            except (RuntimeError, KeyError, ValueError, AttributeError, TypeError):
                _log.debug("a sample was dropped", exc_info=True)  # the main thread changes what is being looked at

    def _status(self) -> m.Status:
        console = self._console
        status = m.Status(console.cell, self._rank, console.state)
        if status.cell != self._cell:
            self._cell, self._rate, self._logged = status.cell, None, (time.monotonic(), metrics.steps())
            self._probe.reset()
        if status.state in ("running", "breakpoint", "input"):
            status.stack, wait = self._probe.sample(self._is_ending_on_gpu())
            if wait and status.state == "running":
                status.state, status.wait = "waiting", wait
        if status.state in ("waiting", "returning", "done", "failed"):
            status.issued = wait_probe.issued()
        status.waiting_share = self._probe.waiting_share
        status.progress, rate = progress_bars.progress()
        status.rate = rate or self._logging_rate()
        if self._is_ending_on_gpu():
            working = "the work that is queued on its GPU" if self._probe.gpu_is_working() else ""
            status.gpu_work = "a copy of its GPU's memory" if self._rescue.busy else working
        with cuda.looking() as allowed:
            status.metrics = metrics.take(wait=False) if allowed or not cuda.on_gpu() else {}
        return status

    def _is_ending_on_gpu(self) -> bool:
        return self._interrupts.ending == self._console.cell and cuda.on_gpu()

    def _logging_rate(self) -> float | None:
        now, steps = time.monotonic(), metrics.steps()
        if now - self._logged[0] >= 1 and steps > self._logged[1]:
            self._rate, self._logged = (steps - self._logged[1]) / (now - self._logged[0]), (now, steps)
        return self._rate

"""Carries out the kernel's orders to end a cell early: hold, release and abort. They come on the channel's thread.

That thread holds `lock` while it serves an order, so a cell never ends in the middle of a pause or an abort.
"""

from __future__ import annotations

import contextlib
import logging
import threading

from nbddp._compat.pytorch.distributed import c10d
from nbddp._protocol import messages as m
from nbddp._rank.distributed.collective_hooks import Pause
from nbddp._rank.distributed.process_groups import Groups
from nbddp._rank.frontend.console import Console
from nbddp._rank.gpu.rescue import Rescue
from nbddp._rank.interrupts import Interrupts

_log = logging.getLogger(__name__)


class Steering:
    def __init__(self, console: Console, groups: Groups, rescue: Rescue, interrupts: Interrupts) -> None:
        self._console, self._groups, self._rescue, self._interrupts = console, groups, rescue, interrupts
        self.lock = threading.Lock()
        #: What lasts until the cell ends. One stack serves both threads, since hooks must come off in reverse order.
        self.until_cell_ends = contextlib.ExitStack()
        self._pause: Pause | None = None

    def hold(self, cell: int) -> None:
        """Pause before the next collective. The kernel repeats this order to learn how far each rank has got."""
        if cell != self._console.cell or self._console.state != "running":
            return
        self._interrupts.ending = cell
        if self._pause is None:
            _log.debug("cell %d: pausing before the next collective", cell)
            self._pause = Pause()
            self.until_cell_ends.enter_context(c10d.before_collectives(self._pause))
        self._console.send(m.Held(cell, self._pause.paused, self._groups.counts()))

    def release(self, order: m.Release) -> None:
        _log.debug("cell %d: released with %r while %s", order.cell, order.action, self._console.state)
        if self._pause:
            self._pause.release(order.action)
        if order.action == "interrupt":
            self._interrupts.interrupt(order.cell)
        elif order.action == "force":
            self._interrupts.force(order.cell)

    def abort(self) -> None:
        self._interrupts.ending = self._console.cell
        if self._groups.broken or not self._groups.uses_nccl:
            self._groups.abort()
        else:
            self._rescue.around(self._groups.abort, self._interrupts.have_mended)

    def end_cell(self) -> None:
        """On the main thread. From here on, a hold is passed over."""
        with self.lock:
            self._console.state, self._pause = "returning", None
            self.until_cell_ends.close()

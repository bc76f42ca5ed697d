"""Decides where a stop may land on a rank: in the user's code, and never in nbddp's bookkeeping."""

from __future__ import annotations

import contextlib
import faulthandler
import signal
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._protocol.conventions import INSIST


class Interrupts:
    def __init__(self, faults: int) -> None:
        #: The latest cell that the kernel has asked to stop.
        self.stopped = 0
        #: Called for an insistent stop that lands outside the user's code.
        self.otherwise: Callable[[], None] = lambda: None
        self._open = False
        signal.signal(INSIST, self._on_signal)
        faulthandler.register(INSIST, faults, all_threads=True, chain=True)
        self.restore()

    def restore(self) -> None:
        """A cell's own handlers end with it, as in ipykernel. Lightning's would make later cells ignore SIGINT."""
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, signum: int, frame: Any) -> None:
        if self._open:
            raise KeyboardInterrupt
        if signum == INSIST:
            self.otherwise()

    def allow(self, cell: int) -> None:
        self._open = True
        if self.stopped == cell:  # the signal came before the cell had begun
            raise KeyboardInterrupt

    def forbid(self) -> None:
        self._open = False

    @contextlib.contextmanager
    def forbidden(self) -> Iterator[None]:
        before, self._open = self._open, False
        try:
            yield
        finally:
            self._open = before

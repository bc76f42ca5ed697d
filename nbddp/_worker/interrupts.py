"""Decides where a stop may land on a rank: in the user's code, and never in nbddp's bookkeeping."""

from __future__ import annotations

import contextlib
import dis
import faulthandler
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._protocol.conventions import INSIST

_MOMENT, _MOST_PUT_OFF = 0.005, 20


class Interrupts:
    def __init__(self, faults: int) -> None:
        #: The latest cell that the kernel has asked to stop.
        self.stopped = 0
        #: Called for an insistent stop that lands outside the user's code.
        self.otherwise: Callable[[], None] = lambda: None
        self._open = False
        self._cell = self._put_off = 0
        signal.signal(INSIST, self._on_signal)
        faulthandler.register(INSIST, faults, all_threads=True, chain=True)
        self.restore()

    def restore(self) -> None:
        """A cell's own handlers end with it, as in ipykernel. Lightning's would make later cells ignore SIGINT."""
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, signum: int, frame: Any) -> None:
        if self._open and self._put_off < _MOST_PUT_OFF and _is_switching_modes(frame):
            self._put_off += 1
            threading.Timer(_MOMENT, self._again, (signum, self._cell)).start()
        elif self._open:
            raise KeyboardInterrupt
        elif signum == INSIST:
            self.otherwise()

    def _again(self, signum: int, cell: int) -> None:
        if self._open and self._cell == cell:
            signal.pthread_kill(threading.main_thread().ident or 0, signum)

    def allow(self, cell: int) -> None:
        self._open, self._cell, self._put_off = True, cell, 0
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


def _is_switching_modes(frame: Any) -> bool:
    """Raising here would leave `no_grad` or `autocast` on for good.

    That is no rare race: a signal waits for a blocked collective, and the `__exit__` around it is the next code to run.
    """
    codes = [f.f_code for f, _ in itertools.islice(traceback.walk_stack(frame), 4)] if frame else []
    unwinding = codes and sys.exc_info()[1] and dis.opmap["WITH_EXCEPT_START"] in codes[0].co_code[::2]
    if unwinding and sys.version_info < (3, 11):  # which runs handlers even before it has called `__exit__`
        return True
    return any(code.co_name in ("__enter__", "__exit__") or code.co_filename.endswith("grad_mode.py") for code in codes)

"""Decides where a stop may land on a rank.

It lands in the user's code, and never in nbddp's bookkeeping, in a change of mode or in an optimizer's update. And it
lands only on a GPU that has run dry and been mended, so that `except` and `finally` never see garbage.
Most of this runs in signal handlers, so it logs nothing.
"""

from __future__ import annotations

import contextlib
import dis
import faulthandler
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from nbddp._compat.pytorch.optim import is_updating
from nbddp._protocol.conventions import INSIST, NUDGE
from nbddp._rank.gpu.rescue import Rescue

#: A stop that cannot land is put off for a moment: this often for a change of mode, and as often as an update needs.
_MOMENT, _MOST_PUT_OFF = 0.005, 20
#: How long a SIGINT from outside waits for the kernel to say that it had the same one.
_WORD_FROM_KERNEL = 0.5
#: Code that swallows the stop gets this many more, this far apart.
_MOST_INSISTED, _INSIST_EVERY = 2, 0.5
#: A main thread that has run no signal handler for this long is taken to be blocked.
_TO_ANSWER = 1.0


class Interrupts:
    def __init__(
        self, faults: int, rescue: Rescue, abandon: Callable[[Any], None], outside_cell: Callable[[], None]
    ) -> None:
        """`abandon` ends the cell from under code that will not end, and does not return. `outside_cell` is called
        for an insistent stop that lands outside the user's code."""
        self._rescue, self._abandon, self._outside_cell = rescue, abandon, outside_cell
        #: The latest cell that the kernel is ending, and the latest that it has told to raise, or to end at any cost.
        self.ending = self._stopped = self._forced = 0
        #: The cell is running, and the main thread is not in nbddp's bookkeeping just now.
        self._running = self._open = False
        self._cell = self._put_off = self._insisted = 0
        self._answered = self._taken_over = False
        self._pid = os.getpid()
        #: Why NUDGE was sent: each is a handler to run on the main thread.
        self._nudges: list[Callable[[Any], None]] = []
        signal.signal(NUDGE, self._on_nudge)
        signal.signal(INSIST, lambda _, frame: self._insist(frame))
        faulthandler.register(INSIST, faults, all_threads=True, chain=True)
        self.restore()

    def restore(self) -> None:
        """A cell's own handlers end with it, as in ipykernel. Lightning's would make later cells ignore SIGINT."""
        signal.signal(signal.SIGINT, self._on_sigint)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def allow(self, cell: int) -> None:
        self._running = self._open = True
        self._cell, self._put_off, self._insisted = cell, 0, 0
        if self._stopped == cell:  # the signal came before the cell had begun
            raise KeyboardInterrupt

    def has_stopped(self, cell: int) -> bool:
        """Whether the kernel has told this cell to raise, whatever its code has made of that."""
        return self._stopped == cell

    def forbid(self) -> None:
        self._running = self._open = False

    @contextlib.contextmanager
    def forbidden(self) -> Iterator[None]:
        before, self._open = self._open, False
        try:
            yield
        finally:
            self._open = before
        self._mend(None)  # the block may have been what waited for the GPU

    # From the channel's thread.

    def interrupt(self, cell: int) -> None:
        """By SIGINT, so that a handler of the user's sees it."""
        self.ending = self._stopped = cell
        _signal_main(signal.SIGINT)

    def force(self, cell: int) -> None:
        self._forced, self._answered = cell, False
        self._nudge(self._insist)
        _after(_TO_ANSWER, self._take_over)

    def _take_over(self) -> None:
        """The main thread is in a call that no signal ends. If that has let go of the GIL, its state can be had."""
        if self._open and not self._answered:
            self._taken_over = True
            self._abandon(sys._current_frames()[threading.main_thread().ident or 0])

    def on_main_thread(self, handler: Callable[[Any], None]) -> None:
        """It is given the frame that was running. No stop lands in it."""

        def guarded(frame: Any) -> None:
            before, self._open = self._open, False
            try:
                handler(_below_handlers(frame))
            finally:
                self._open = before
            if before and self._stopped == self._cell:
                self._raise_once(frame)

        self._nudge(guarded)

    def have_mended(self) -> None:
        """The main thread mends the GPU before it does anything else, whatever the cell has done with SIGINT."""
        self._nudge(self._mend)

    # On the main thread, between any two instructions.

    def _nudge(self, handler: Callable[[Any], None]) -> None:
        self._nudges.append(handler)
        _signal_main(NUDGE)

    def _on_nudge(self, signum: int, frame: Any) -> None:
        self._answered = True
        if self._taken_over:  # the call has returned after all, and must change nothing more
            threading.Event().wait()
        if self._nudges:
            handler = self._nudges.pop(0)
            if self._nudges:  # this one may raise
                _signal_main(NUDGE)
            handler(frame)

    def _later(self, seconds: float, handler: Callable[[Any], None]) -> None:
        cell = self._cell
        _after(seconds, lambda: self._nudge(lambda frame: handler(frame) if self._cell == cell else None))

    def _on_sigint(self, signum: int, frame: Any) -> None:
        if os.getpid() != self._pid:
            if get_worker_info() is None:  # a loader ends its own workers, and fails if they go first
                raise KeyboardInterrupt
        elif self._open and (self._stopped == self._cell or not self._kernel_had_it_too()):
            self._raise(frame)

    def _kernel_had_it_too(self) -> bool:
        """VS Code's stop button signals every descendant. The kernel then ends the cell, as for any other press."""
        deadline = time.monotonic() + _WORD_FROM_KERNEL
        while self.ending != self._cell and time.monotonic() < deadline:
            time.sleep(_MOMENT)
        return self.ending == self._cell

    def _raise(self, frame: Any) -> None:
        if not self._open:
            return
        frame = _below_handlers(frame)
        if not is_updating(frame):
            if self._put_off >= _MOST_PUT_OFF or not _is_switching_modes(frame):
                self._settle_and_raise()
            self._put_off += 1
        self._later(_MOMENT, self._raise_once)

    def _settle_and_raise(self) -> NoReturn:
        with self.forbidden():
            self._rescue.settle()
        raise KeyboardInterrupt

    def _raise_once(self, frame: Any) -> None:
        if not _is_cleaning_up():
            self._raise(frame)

    def _mend(self, frame: Any) -> None:
        if self._open and self._rescue.is_due:
            self._settle_and_raise()  # what the interrupted call returned may be garbage

    def _insist(self, frame: Any) -> None:
        """Code that is dealing with the stop may take its time. Code that has swallowed it is ended."""
        if not self._running:
            self._outside_cell()
            return
        self._later(_INSIST_EVERY, lambda frame: self._insist(frame) if self._running else None)
        may_take_its_time = self._forced != self._cell and (_is_cleaning_up() or is_updating(frame))
        if not self._open or may_take_its_time:
            return
        self._insisted += 1
        if self._insisted > _MOST_INSISTED:
            self._abandon(frame)
        self._raise(frame)


def _after(seconds: float, call: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, call)
    timer.daemon = True
    timer.start()


def _signal_main(signum: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signum)


def involves(error: BaseException | None, kinds: Any) -> bool:
    """Whether it is one of these, or was raised while one of them was being handled."""
    for _ in range(10):
        if error is None or isinstance(error, kinds):
            return error is not None
        error = error.__context__
    return False


def _is_cleaning_up() -> bool:
    return involves(sys.exc_info()[1], KeyboardInterrupt)


def _below_handlers(frame: Any) -> Any:
    """The code that a stop would land in. A handler may itself be interrupted, by the retry that it has just set up."""
    for caller, _ in traceback.walk_stack(frame) if frame else ():
        if caller.f_globals is globals():
            frame = caller.f_back
    return frame


def _is_switching_modes(frame: Any) -> bool:
    """Raising here would leave `no_grad` or `autocast` on for good.

    That is no rare race: a signal waits for a blocked collective, and the `__exit__` around it is the next code to run.
    """
    codes = [f.f_code for f, _ in itertools.islice(traceback.walk_stack(frame), 4)] if frame else []
    unwinding = codes and sys.exc_info()[1] and dis.opmap["WITH_EXCEPT_START"] in codes[0].co_code[::2]
    if unwinding and sys.version_info < (3, 11):  # which runs handlers even before it has called `__exit__`
        return True
    return any(code.co_name in ("__enter__", "__exit__") or code.co_filename.endswith("grad_mode.py") for code in codes)

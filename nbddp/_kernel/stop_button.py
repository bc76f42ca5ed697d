"""The stop button. While nbddp works, a press is counted, and it raises only where that is known to be safe.

Runs in the kernel. Only the main thread gets signals, so work on another thread is never interrupted from here.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

#: Presses within this many seconds of one that counted are part of it, as the second half of a double-click is.
ONE_PRESS = 1.5


class StopButton:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.presses = 0
        self._wake = wake
        self._armed = False
        self._depth = 0
        #: When the last press that counted was made.
        self._counted: float | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A press that nobody has taken by the end of the block is raised then."""
        outermost = not self._depth and threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGINT, self._press) if outermost else None
        armed, self._armed = self._armed, False
        self._depth += 1
        try:
            yield
            if outermost:
                self.check()
        finally:
            self._depth -= 1
            self._armed = armed
            if outermost:
                self.presses, self._counted = 0, None
                signal.signal(signal.SIGINT, before or signal.default_int_handler)

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """For work that leaves nothing half-done if it is interrupted."""
        before, self._armed = self._armed, True
        try:
            self.check()
            yield
        finally:
            self._armed = before

    def take(self) -> int:
        presses, self.presses = self.presses, 0
        return presses

    def check(self) -> None:
        if self.take():
            raise KeyboardInterrupt

    def _press(self, signum: int, frame: Any) -> None:
        if self._counted is not None and time.monotonic() - self._counted < ONE_PRESS:
            return
        self._counted = time.monotonic()
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt
        self.presses += 1
        self._wake()

"""The stop button. While nbddp works, a press is counted, and it raises only where that is known to be safe."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class StopButton:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.presses = 0
        self._wake = wake
        self._armed = False
        self._depth = 0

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
                self.presses = 0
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
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt
        self.presses += 1
        self._wake()

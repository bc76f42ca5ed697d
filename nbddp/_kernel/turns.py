"""Whose turn it is with the pool. A background run's thread has it for hours, and lets others in between its steps."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Turn:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` ends the wait for events that whoever has the turn may be in."""
        self._wake, self._changed = wake, threading.Condition()
        self._holder: threading.Thread | None = None
        self._depth = self._waiting = 0

    @property
    def is_mine(self) -> bool:
        return self._holder is threading.current_thread()

    def acquire(self, blocking: bool = True) -> bool:
        with self._changed:
            if self._holder and not self.is_mine:
                if not blocking:
                    return False
                self._waiting += 1
                try:
                    self._wake()
                    self._changed.wait_for(lambda: self._holder is None)
                finally:
                    self._waiting -= 1
                    self._changed.notify_all()
            self._holder, self._depth = threading.current_thread(), self._depth + 1
            return True

    def release(self) -> None:
        with self._changed:
            self._depth -= 1
            if not self._depth:
                self._holder = None
                self._changed.notify_all()

    def let_others_in(self) -> None:
        """For a holder that has acquired it once."""
        with self._changed:
            if self._waiting:
                self.release()
                self._changed.wait_for(lambda: self._holder is None and not self._waiting)
                self.acquire()

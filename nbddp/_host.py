"""What the helpers need from the process that they run in.

The defaults serve a plain cell and a script. A rank replaces `current` with a host that talks to the notebook.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import Any


class Host:
    #: The device of this rank, such as "cuda:1". None outside a pool.
    device: str | None = None
    #: Names of the guards that are switched on. Only a pool's ranks run guards.
    guards: frozenset[str] = frozenset()
    #: A stop has come while stops were deferred.
    stop_is_due = False

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._handlers: dict[int, Any] = {}
        self._signal = 0

    def notice(self, text: str) -> None:
        """Say one line to the user, once for all ranks."""
        if text not in self._said:
            self._said.add(text)
            self.tell(text)

    def tell(self, text: str) -> None:
        """The same, even if it has been said before."""
        if os.environ.get("RANK", "0") == "0":
            print(f"nbddp: {text}", file=sys.stderr)

    def defer_stops(self, seconds: float) -> None:
        """Have a stop only set `stop_is_due`, for at most this long. With 0, one that is due takes effect.

        Here a stop is SIGINT or SIGTERM, and it is a second one that ends the waiting.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        if seconds and not self._handlers:
            self._handlers = {
                number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
            }
        elif not seconds:
            while self._handlers:
                signal.signal(*self._handlers.popitem())
            if self.stop_is_due:
                self.stop_is_due = False
                signal.raise_signal(self._signal)

    def stop_now(self) -> None:
        """On every rank, once one of them has found that a stop is due."""
        self.stop_is_due, self._signal = True, self._signal or signal.SIGTERM
        self.defer_stops(0)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.stop_is_due:
            self.defer_stops(0)
        else:
            self.stop_is_due, self._signal = True, number

    def notice_once(self, text: str) -> None:
        """Say it once in the notebook's life, however many cells and processes find it to be so."""
        self.notice(text)

    def compare(self, key: str, value: str, *, if_same: str = "", if_different: str = "", topic: str = "") -> None:
        """Give a notice, or none, once every rank has offered its `value` for `key`. It never waits for a rank.

        A cell gives only the first notice on a `topic`.
        """

    def append_to_log(self, path: str, text: str) -> None:
        """From a rank on another machine: add lines to one of the notebook's log files."""


current = Host()

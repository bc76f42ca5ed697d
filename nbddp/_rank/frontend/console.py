"""A rank's line to the user: notices, displays, warnings, and questions that wait for an answer.

Only the rank's own process sends, and only once it is connected. Displays and printed lines keep their order.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from nbddp import _host
from nbddp._compat import features, interpreter
from nbddp._protocol import messages as m


class NoInput(EOFError):
    """The front end cannot ask, as under nbclient."""


class Console(_host.Host):
    def __init__(self, device: str | None) -> None:
        super().__init__()
        self.device = device
        self.cell = 0
        self.state: m.State = "starting"
        self.answers: queue.SimpleQueue[m.Answer] = queue.SimpleQueue()
        self.shown = threading.Semaphore(0)
        self._deferred = 0.0
        self._pid: int | None = None
        self._asking = threading.RLock()

    @property
    def connected(self) -> bool:
        """False in the fork server, and in a loader worker or another forked child."""
        return os.getpid() == self._pid

    def install(self) -> None:
        _host.current = self
        interpreter.replace_input(self.ask)
        warnings.showwarning = self._warn

    def connect(self, send: Callable[[m.Message], None]) -> None:
        """Every rank tells of the features that were missed until here, and the kernel says each of them once."""
        self._send, self._pid, self._said = send, os.getpid(), set()
        for feature in features.missed():
            self.notice_once(feature.notice)

    def begin(self, cell: int) -> None:
        self.cell = cell
        self._said.clear()
        self._deferred, self.stop_is_due = 0.0, False
        self.answers = queue.SimpleQueue()

    def send(self, message: m.Message) -> None:
        if self.connected:
            self._send(message)

    def notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            # The kernel drops a notice from a cell that has ended, but always says one from cell 0.
            self.send(m.Notice(m.printable(text), 0 if self.state in ("done", "failed") else self.cell))

    def tell(self, text: str) -> None:
        self.notice(text)

    def defer_stops(self, seconds: float) -> None:
        if seconds != self._deferred and not 0.8 * self._deferred < seconds < 1.2 * self._deferred:
            self._deferred = seconds
            self.send(m.Deferring(self.cell, seconds))

    def stop_now(self) -> None:
        """The kernel then ends the cell as it would have at once."""
        self.defer_stops(0)
        while True:
            time.sleep(1)

    def notice_once(self, text: str) -> None:
        self.send(m.Notice(m.printable(text), once=True))

    def compare(self, key: str, value: str, *, if_same: str = "", if_different: str = "", topic: str = "") -> None:
        self.send(m.Evidence(self.cell, key, value, if_same, if_different, topic))

    def append_to_log(self, path: str, text: str) -> None:
        self.send(m.Logged(m.printable(path), m.printable(text)))

    def display(self, kind: Any, data: dict[str, Any], metadata: dict[str, Any], display_id: str = "") -> None:
        if not self.connected:
            print(data.get("text/plain", ""), file=sys.stderr if kind == "warning" else sys.stdout)
            return
        flush_streams()
        self._send(m.Display(self.cell, kind, data, metadata, display_id))
        self.shown.acquire(timeout=5)  # or lines printed after it could overtake it

    def ask(self, prompt: str, kind: Any, text: str = "", digest: str = "", depth: int = 0) -> str:
        ask = m.Ask(self.cell, m.printable(prompt), kind, m.printable(text), digest, depth)
        answer = self.request(ask, kind == "debugger")
        if answer.text is None:
            raise NoInput(answer.error)
        return answer.text

    def request(self, message: m.Message, debugging: bool) -> m.Answer:
        if not self.connected:
            return m.Answer(None, "a loader worker or another child process cannot ask for input")
        with self._asking:
            flush_streams()
            before, self.state = self.state, "breakpoint" if debugging else "input"
            try:
                self._send(message)
                return self.answers.get()
            finally:
                self.state = before

    def _warn(
        self, message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        text = m.printable(warnings.formatwarning(message, category, filename, lineno, line))
        self.display("warning", {"text/plain": text.rstrip("\n")[:20_000]}, {})


def flush_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()

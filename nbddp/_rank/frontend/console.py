"""A rank's line to the user: notices, displays, warnings, and questions that wait for an answer."""

from __future__ import annotations

import builtins
import getpass
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from nbddp import _host
from nbddp._protocol import messages as m


class NoInput(EOFError):
    """The front end cannot ask, as under nbclient."""


class Console(_host.Host):
    def __init__(self, device: str, send: Callable[[m.Message], None]) -> None:
        super().__init__()
        self.device = device
        self.cell = 0
        self.state: m.State = "starting"
        self.answers: queue.SimpleQueue[m.Answer] = queue.SimpleQueue()
        self.shown = threading.Semaphore(0)
        self._send = send
        self._pid = os.getpid()
        self._asking = threading.RLock()

    @property
    def connected(self) -> bool:
        """False in a loader worker or another forked child."""
        return os.getpid() == self._pid

    def install(self) -> None:
        _host.current = self
        builtins.input = lambda prompt="": self.ask(str(prompt), "input")
        getpass.getpass = lambda prompt="Password: ", stream=None, **_: self.ask(str(prompt), "password")
        warnings.showwarning = self._warn

    def begin(self, cell: int) -> None:
        self.cell = cell
        self._said.clear()
        self.answers = queue.SimpleQueue()

    def send(self, message: m.Message) -> None:
        if self.connected:
            self._send(message)

    def notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.send(m.Notice(m.printable(text), self.cell))

    def compare(self, key: str, value: str, *, if_same: str = "", if_different: str = "") -> None:
        self.send(m.Evidence(self.cell, key, value, if_same, if_different))

    def display(self, kind: Any, data: dict[str, Any], metadata: dict[str, Any], display_id: str = "") -> None:
        if not self.connected:
            print(data.get("text/plain", ""), file=sys.stderr if kind == "warning" else sys.stdout)
            return
        flush_streams()
        self._send(m.Display(self.cell, kind, data, metadata, display_id))
        self.shown.acquire(timeout=5)  # or lines printed after it could overtake it

    def ask(self, prompt: str, kind: Any, text: str = "") -> str:
        answer = self.request(m.Ask(self.cell, m.printable(prompt), kind, m.printable(text)), kind == "debugger")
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

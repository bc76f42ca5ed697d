"""debugpy on a rank. The Debug Adapter Protocol passes between it and the kernel over the rank's own channel."""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any

from nbddp._compat import debug_protocol
from nbddp._protocol import messages as m
from nbddp._rank.frontend.console import Console, flush_streams

#: The rank's own requests are numbered from here, above any of the kernel's.
_OWN = 1 << 40
_PATIENCE = 60


class VisualSession:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._socket: socket.socket | None = None
        self._numbers, self._writing = itertools.count(_OWN), threading.Lock()
        self._replies: dict[int, queue.SimpleQueue[None]] = {}
        self._sources: dict[str, Any] = {}
        self._is_passing = True
        self._stopped: int | None = None

    @contextlib.contextmanager
    def attached(self, requests: str) -> Iterator[None]:
        """`requests` has the arguments of "attach", and then the commands that set the breakpoints."""
        if not debug_protocol.ON_A_SOCKET.holds:
            yield
            return
        attach, *setting = json.loads(requests)
        if self._socket is None:
            self._start(attach)
        for command, arguments in setting:
            self._ask(command, arguments)
        self._is_passing = False
        debug_protocol.trace(True)
        try:
            yield
        finally:
            debug_protocol.trace(False)
            self._pass_by()

    def hear(self, message: m.DebugProtocol) -> None:
        """On the channel's thread."""
        if self._socket and message.body:
            self._write(json.loads(message.body))
        elif self._socket:
            self._pass_by()

    def _start(self, attach: dict[str, Any]) -> None:
        self._socket, theirs = socket.socketpair()
        debug_protocol.hide(threading.Thread(target=self._read, name="nbddp-debugpy", daemon=True)).start()
        debug_protocol.serve(theirs)
        self._ask("initialize", {"adapterID": "nbddp", "pathFormat": "path", "supportsVariableType": True})
        self._ask("attach", attach)
        self._ask("configurationDone", {})

    def _pass_by(self) -> None:
        self._is_passing = True
        for source in list(self._sources.values()):
            self._request("setBreakpoints", {"source": source, "breakpoints": []})
        self._sources.clear()
        self._request("setExceptionBreakpoints", {"filters": []})
        if self._stopped is not None:
            self._request("continue", {"threadId": self._stopped})

    def _ask(self, command: str, arguments: dict[str, Any]) -> None:
        reply = self._replies[number := next(self._numbers)] = queue.SimpleQueue()
        self._request(command, arguments, number)
        reply.get(timeout=_PATIENCE)

    def _request(self, command: str, arguments: dict[str, Any], number: int = _OWN - 1) -> None:
        self._write({"type": "request", "seq": number, "command": command, "arguments": arguments})

    def _write(self, request: dict[str, Any]) -> None:
        assert self._socket is not None
        if request["command"] == "setBreakpoints" and request["arguments"]["breakpoints"]:
            self._sources[request["arguments"]["source"]["path"]] = request["arguments"]["source"]
        body = json.dumps(request).encode()
        with self._writing:
            self._socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def _read(self) -> None:
        assert self._socket is not None
        stream = self._socket.makefile("rb")
        while header := stream.readline():
            stream.readline()
            self._take(json.loads(stream.read(int(header.partition(b":")[2]))))

    def _take(self, message: dict[str, Any]) -> None:
        console, event = self._console, message.get("event")
        if reply := self._replies.pop(message.get("request_seq", 0), None):
            reply.put(None)
            return
        if event == "stopped":
            self._stopped = message["body"]["threadId"]
            if self._is_passing:
                self._pass_by()
                return
            flush_streams()
            console.state = "breakpoint"
        elif event == "continued":
            self._stopped = None
            if console.state == "breakpoint":
                console.state = "running"
        if event in ("stopped", "continued", None):
            console.send(m.DebugProtocol(console.cell, json.dumps(message)))

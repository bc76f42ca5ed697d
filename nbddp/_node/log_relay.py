"""The supervisor's part in the debug log: it passes the switch down, and the records up to the kernel."""

from __future__ import annotations

import contextlib
import socket

from nbddp import _debug_log
from nbddp._protocol import log_forwarding
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link


class LogRelay:
    def __init__(self, kernel: Link) -> None:
        self._kernel = kernel
        self.socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        #: The one end that the fork server and all ranks write to.
        self._theirs = File(theirs.detach())

    def switch(self, on: bool) -> None:
        forward = lambda record: self._kernel.send(log_forwarding.as_message(record, "supervisor"))  # noqa: E731
        _debug_log.send_to(forward if on else None)

    def tell(self, process: Link, role: str) -> None:
        process.send(m.DebugLog(_debug_log.is_on(), role), [self._theirs])

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._kernel.send(m.decode(self.socket.recv(log_forwarding.LONGEST_DATAGRAM)))

"""Carries the debug log's records from the processes of a node to the kernel's `nbddp` logger. Runs in all of them.

A rank or a fork server writes each record as one datagram to its supervisor, and not to its channel, whose messages
wait for a thread. So once `debug()` has returned, no crash can lose the record, and no interrupt can cut it in two.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Sequence

from nbddp import _debug_log
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link

_log = logging.getLogger(__name__)

#: In bytes. A record's text is cut in the middle so that it fits.
_LONGEST_DATAGRAM = 1 << 16
_LONGEST_TEXT = 8000


def follow(order: m.Message, files: Sequence[File]) -> None:
    """Obey a `DebugLog` from the supervisor, whose first message is always one."""
    assert isinstance(order, m.DebugLog)
    (supervisor,) = files

    def forward(record: logging.LogRecord) -> None:
        os.write(supervisor.fd, m.encode(_as_message(record, order.role)))

    _debug_log.send_to(forward if order.on else None)
    _log.debug("the log is on")


class LogRelay:
    """In the supervisor. It passes the switch down, and the records up to the kernel."""

    def __init__(self, kernel: Link) -> None:
        self._kernel = kernel
        self.socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        #: The one end that the fork server and all ranks write to.
        self._theirs = File(theirs.detach())

    def switch(self, on: bool) -> None:
        _debug_log.send_to((lambda record: self._kernel.send(_as_message(record, "supervisor"))) if on else None)

    def tell(self, process: Link, role: str) -> None:
        process.send(m.DebugLog(_debug_log.is_on(), role), [self._theirs])

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._kernel.send(m.decode(self.socket.recv(_LONGEST_DATAGRAM)))


def _as_message(record: logging.LogRecord, role: str) -> m.DebugRecord:
    text = m.printable(logging.Formatter().format(record))
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT // 2] + " [...] " + text[-_LONGEST_TEXT // 2 :]
    return m.DebugRecord(role, os.getpid(), record.created, record.name, record.levelno, text)


def log_here(message: m.DebugRecord, node: str) -> None:
    """In the kernel. One that arrives after the log was switched off is dropped."""
    if _debug_log.is_on():
        record = logging.LogRecord(message.logger, message.level, "", 0, message.text, None, None)
        record.process, record.created, record.msecs = message.pid, message.time, message.time % 1 * 1000
        vars(record).update(node=node, role=message.role)
        _debug_log.logger.handle(record)

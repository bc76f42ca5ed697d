"""The supervisor's hold on one rank: its channel, its pipes, and the evidence of how it ended.

It exists before the rank's process does, so a kill that comes before the pid is known is carried out by `started`.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import signal
import socket
from collections.abc import Callable

import psutil

from nbddp._node import processes
from nbddp._node.meters import Meter
from nbddp._node.streams import Kind, Log, RankOutput
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link, LocalChannel
from nbddp._protocol.conventions import INSIST

_log = logging.getLogger(__name__)

_PIPE_SIZE = 1 << 20
_FAULTS_SIZE = 1 << 16
_READ = 1 << 15


class Rank:
    def __init__(self, number: int, log: Log, deliver: Callable[[Rank, m.Message | None, list[File]], None]) -> None:
        self.number = number
        self.output = RankOutput(number, log)
        self.pid = 0
        self.meter: Meter | None = None
        #: The exit code, once the process has been reaped.
        self.code: int | None = None
        self.connected = True
        self.killed = False
        self.oom_kills = processes.oom_kills()
        ours, theirs = socket.socketpair()
        out, their_out = _pipe(_PIPE_SIZE)
        err, their_err = _pipe(_PIPE_SIZE)
        self.pipes: dict[Kind, File] = {"stdout": out, "stderr": err}
        #: What faulthandler writes. A rank must never block on that.
        self._faults, their_faults = _pipe(_FAULTS_SIZE)
        os.set_blocking(their_faults.fd, False)
        #: Never written to. When it closes, the operating system kills the rank's group.
        their_lifeline, self._lifeline = map(File, os.pipe())
        self._stack = b""
        self._children: list[psutil.Process] = []
        #: What the rank is started with, in the order that it expects.
        self.ends = [File(theirs.detach()), their_out, their_err, their_faults, their_lifeline]
        self.link = Link(LocalChannel(ours), lambda message, files: deliver(self, message, files))

    def started(self, pid: int) -> None:
        _log.debug("rank %d has pid %d", self.number, pid)
        self.pid, self.ends = pid, []
        if self.killed or not self.connected:
            self.kill()

    def read(self, stream: Kind, most: int = _PIPE_SIZE) -> bool:
        """Take what is waiting in a pipe. False once it has closed."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(most // _READ + 1):
                if not (data := os.read(self.pipes[stream].fd, _READ)):
                    return False
                self.output.feed(stream, data)
        return True

    def catch_up(self) -> None:
        for stream in self.pipes:
            self.read(stream)
        self.output.end_lines()

    def signal(self, how: str) -> None:
        _log.debug("signalling rank %d: %s", self.number, how)
        is_running = self.pid and self.code is None
        if how == "kill":
            self.killed = True
            if is_running:
                self.kill()
        elif is_running:
            self._read_faults()
            processes.send(self.pid, INSIST)
            processes.interrupt(self._children)

    def note_children(self) -> None:
        """When it is first interrupted. What it starts after that is its clean-up, and is left to finish."""
        self._children = processes.children_of(self.pid) if self.pid else []

    def kill(self) -> None:
        """With its group, which holds its loader workers and shell commands, and may outlive it."""
        if self.pid:
            if self.code is None:  # it may not lead its group yet
                processes.send(self.pid, signal.SIGKILL)
            processes.send(-self.pid, signal.SIGKILL)

    def _read_faults(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._stack = os.read(self._faults.fd, _FAULTS_SIZE) or self._stack

    def begin(self, shared_by: int) -> None:
        self.catch_up()
        self._read_faults()
        self._stack, self._children = b"", []
        self.output.begin(shared_by)
        if self.meter:
            self.meter.begin()

    def obituary(self) -> m.Exited:
        self._read_faults()
        code = self.code or 0
        starved = code == -signal.SIGKILL and not self.killed and processes.oom_kills() > self.oom_kills
        _log.debug("rank %d ended with %d; killed by nbddp: %s; by OOM: %s", self.number, code, self.killed, starved)
        stack, last_output = self._stack.decode(errors="replace"), self.output.latest.decode(errors="replace")
        return m.Exited(self.number, code, stack, starved, last_output)


def _pipe(size: int) -> tuple[File, File]:
    """Its first end is for reading, and never blocks."""
    reading, writing = map(File, os.pipe())
    os.set_blocking(reading.fd, False)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has it, and it limits the size
        fcntl.fcntl(reading.fd, fcntl.F_SETPIPE_SZ, size)
    return reading, writing

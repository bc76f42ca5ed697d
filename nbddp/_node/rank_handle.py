"""The supervisor's hold on one rank: its channel, its pipes, and the evidence of how it ended."""

from __future__ import annotations

import contextlib
import fcntl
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

_PIPE_SIZE = 1 << 20
_READ = 1 << 15


class Rank:
    def __init__(self, number: int, log: Log, deliver: Callable[[Rank, m.Message | None, list[File]], None]) -> None:
        self.number = number
        self.output = RankOutput(number, log)
        self.pid = 0
        self.meter: Meter | None = None
        self.code: int | None = None
        self.connected = True
        self.killed = False
        self.oom_kills = processes.oom_kills()
        ours, theirs = socket.socketpair()
        out, err, self._faults, lifeline = (tuple(map(File, os.pipe())) for _ in range(4))
        self.pipes: dict[Kind, File] = {"stdout": out[0], "stderr": err[0]}
        for pipe in (out[0], err[0], *self._faults):
            os.set_blocking(pipe.fd, False)
            with contextlib.suppress(AttributeError, OSError):
                fcntl.fcntl(pipe.fd, fcntl.F_SETPIPE_SZ, _PIPE_SIZE if pipe not in self._faults else 1 << 16)
        #: Never written to. When it closes, the operating system kills the rank's group.
        self._lifeline = lifeline[1]
        self._stack = b""
        self._children: list[psutil.Process] = []
        #: What the rank is started with, in the order that it expects.
        self.ends = [File(theirs.detach()), out[1], err[1], self._faults[1], lifeline[0]]
        self._faults = self._faults[:1]
        self.link = Link(LocalChannel(ours), lambda message, files: deliver(self, message, files))

    def started(self, pid: int) -> None:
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
        self.killed |= how == "kill"
        if not self.pid or self.code is not None:
            return
        if how == "kill":
            self.kill()
        else:
            self._read_faults()
            processes.send(self.pid, INSIST)
            processes.interrupt(self._children)

    def note_children(self) -> None:
        """When it is first interrupted. What it starts after that is its clean-up, and is left to finish."""
        self._children = processes.children_of(self.pid) if self.pid else []

    def kill(self) -> None:
        if self.pid:
            processes.send(self.pid, signal.SIGKILL, process=self.code is None, group=True)

    def _read_faults(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._stack = os.read(self._faults[0].fd, 1 << 16) or self._stack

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
        words = (text.decode(errors="replace") for text in (self._stack, self.output.latest))
        return m.Exited(self.number, code, next(words), starved, next(words))

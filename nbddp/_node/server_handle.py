"""The supervisor's hold on its fork server, and the way round it where forking is unsafe."""

from __future__ import annotations

import logging
import os
import signal
import socket
import tempfile
from collections.abc import Callable

import msgspec

from nbddp._node import processes
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link, LocalChannel

_log = logging.getLogger(__name__)


class ForkServer:
    def __init__(self, config: m.Configure, deliver: Callable[[ForkServer, m.Message | None], None]) -> None:
        self.config = config
        self.env = {**os.environ, **config.env} if config.extend else config.env
        self.inventory: m.Inventory | None = None
        self.alive = True
        #: The ranks that it has been asked for and has not yet delivered.
        self.owed: list[list[int]] = []
        self._output = tempfile.TemporaryFile(prefix="nbddp-")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self.pid = processes.start("nbddp._rank.fork_server", [fd], self.env, [fd], self._output.fileno())
        _log.debug("started a fork server with pid %d; it may fork: %s", self.pid, config.fork)
        self.link = Link(LocalChannel(ours), lambda message, _: deliver(self, message))

    @property
    def forks(self) -> bool:
        return self.config.fork and not (self.inventory and self.inventory.unclean)

    def start_afresh(self, spec: m.RankSpec, files: list[File]) -> int:
        fds = [file.fd for file in files]
        args = [msgspec.json.encode(spec).decode(), *fds]
        return processes.start("nbddp._rank.startup", args, self.env, fds, files[2].fd)

    def last_words(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 2000, 0))
        return self._output.read().decode(errors="replace").strip()

    def close(self) -> None:
        if self.alive:
            processes.send(self.pid, signal.SIGKILL)
        self.alive = False
        self.link.close()

"""A launcher starts one supervisor on each machine and hands back a channel to it, no more. Runs in the kernel."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from nbddp._compat.debug_protocol import undebugged
from nbddp._protocol.channel import Channel, LocalChannel
from nbddp._protocol.conventions import python_command


@dataclass
class Connection:
    name: str
    channel: Channel
    #: The node's address as the other nodes see it.
    address: str = "127.0.0.1"
    #: It shares the kernel's files and environment, and descriptors can be passed to it.
    local: bool = True
    #: The network interface that the user chose, if any.
    interface: str = ""
    #: By which other nodes know it.
    certificate: str = ""


class Launcher(Protocol):
    def start(self, say: Callable[[str], None], kept: Collection[int] = ()) -> dict[int, Connection]:
        """A new supervisor on every node but the `kept` ones, by index. May be interrupted, and called again."""

    def stop(self) -> None:
        """Release what `start` took. The channels are closed by then, and a supervisor ends when its channel does."""


class LocalLauncher:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, say: Callable[[str], None], kept: Collection[int] = ()) -> dict[int, Connection]:
        self.stop()
        ours, theirs = socket.socketpair()
        with theirs, undebugged():
            # In a session of its own: Jupyter sends the stop button's SIGINT to the kernel's whole process group.
            self._process = subprocess.Popen(
                python_command("nbddp._node.supervisor", theirs.fileno(), os.getpid()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        return {0: Connection(socket.gethostname(), LocalChannel(ours))}

    def stop(self) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(4)
            self._process.kill()
            self._process.wait()
        self._process = None

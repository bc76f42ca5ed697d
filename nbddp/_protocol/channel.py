"""Carries messages, each with any number of open files, between two processes. Runs in all of them.

Messages arrive whole and in order. Files are how bulk data travels. On one machine the descriptor itself is passed, so
nothing is copied.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from nbddp._protocol.messages import Message, decode, encode

_log = logging.getLogger(__name__)

_HEADER = struct.Struct("!QI")
_FILES_AT_ONCE = 200  # Linux takes 253 descriptors in one call


class File:
    """An open descriptor that is closed when the last reference to it goes."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)
        self.close.atexit = False


class Channel(Protocol):
    """One thread may send while another receives. Both raise `OSError` or `EOFError` once the peer is gone."""

    def send(self, message: Message, files: Sequence[File] = ()) -> None: ...

    def receive(self) -> tuple[Message, list[File]]: ...

    def close(self) -> None:
        """Hang up, and wake a thread that is sending or receiving."""


class LocalChannel:
    """Over one end of a socket pair, which has no address that another process could reach."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.set_inheritable(False)
        self.socket = sock
        self._sending = threading.Lock()
        close_in_children(sock)

    def send(self, message: Message, files: Sequence[File] = ()) -> None:
        body = encode(message)
        with self._sending:
            self.socket.sendall(_HEADER.pack(len(body), len(files)) + body)
            for start in range(0, len(files), _FILES_AT_ONCE):
                socket.send_fds(self.socket, [b"F"], [file.fd for file in files[start : start + _FILES_AT_ONCE]])

    def receive(self) -> tuple[Message, list[File]]:
        size, count = _HEADER.unpack(_read_exactly(self.socket, _HEADER.size))
        message = decode(_read_exactly(self.socket, size))
        files: list[File] = []
        while len(files) < count:
            _, fds, flags, _ = socket.recv_fds(self.socket, 1, _FILES_AT_ONCE)
            files += map(File, fds)
            for fd in fds:
                os.set_inheritable(fd, False)
            if not fds or flags & socket.MSG_CTRUNC:
                raise EOFError("the peer hung up, or this process may open no more files")
        return message, files

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def _read_exactly(sock: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = sock.recv_into(rest)
        if not count:
            raise EOFError("the peer hung up")
        rest = rest[count:]
    return data


class Link:
    """A channel whose owner never blocks on it. `deliver` gets each message, and then None, on another thread."""

    def __init__(self, channel: Channel, deliver: Callable[[Message | None, list[File]], None]) -> None:
        self.channel = channel
        self._outbox: queue.SimpleQueue[tuple[Message, Sequence[File]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(deliver,), name="nbddp-read", daemon=True).start()
        self._writer = threading.Thread(target=self._write, name="nbddp-write", daemon=True)
        self._writer.start()

    def send(self, message: Message, files: Sequence[File] = ()) -> None:
        self._outbox.put((message, files))

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    def drain(self) -> None:
        """Wait until all that was sent has left. Nothing more is sent after that."""
        self._outbox.put(None)
        self._writer.join()

    def close(self) -> None:
        self._outbox.put(None)
        self.channel.close()

    def _read(self, deliver: Callable[[Message | None, list[File]], None]) -> None:
        try:
            while True:
                deliver(*self.channel.receive())
        except (OSError, EOFError) as error:
            _log.debug("a %s has closed: %r", type(self.channel).__name__, error)
        finally:
            deliver(None, [])

    def _write(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # the reader reports the loss
            while item := self._outbox.get():
                self.channel.send(*item)
                del item  # its files must not stay open until the next message


_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_children(*sockets: socket.socket) -> None:
    _open_sockets.update(sockets)


def _close_in_child() -> None:
    """A forked child, such as a loader worker, must not keep a channel open: peers exit when theirs closes."""
    for sock in list(_open_sockets):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)

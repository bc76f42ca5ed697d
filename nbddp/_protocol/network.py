"""The channel between the kernel and a supervisor on another machine. Runs on both.

Messages keep their order. A `Segment` does not: its file goes in bounded chunks that every other message overtakes,
so a stop is never behind a transfer. `receive` tells of a file's progress with `Arriving`, and of one that there is
no room for with `Stored`. A `Cancel`, sent or received, ends this side's sending of those files.

Each side notices the other's loss without its help. The node beats, and the kernel gives up on a silent one. A kernel
may hold the GIL for minutes, so the node relies on TCP keepalive instead, which the kernel's operating system answers.
"""

from __future__ import annotations

import contextlib
import enum
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, close_in_children
from nbddp._resources import free_memory

CHUNK = 256 << 10
#: Seconds of silence after which the kernel takes a node to be lost.
SILENCE = 15
#: The same while it is being told to kill ranks: somebody is waiting for a cell to end.
_SILENCE_AT_A_KILL = 3
_BEAT = 1
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 7}  # 18 s in all
_PROGRESS_EVERY = 0.1
_CHECK_ROOM_FROM = 64 << 20
_HEADER = struct.Struct("!BQQ")  # the kind of frame, a segment's number, a size


class _Frame(enum.IntEnum):
    BEAT = 0
    MESSAGE = 1
    OPEN = 2
    CHUNK = 3
    DONE = 4
    DROP = 5


@dataclass
class _Arrival:
    file: File | None = None
    size: int = 0


class NetworkChannel:
    def __init__(
        self, incoming: socket.socket, outgoing: socket.socket, new_file: Callable[[bool], File], in_kernel: bool
    ) -> None:
        """`new_file` makes an empty file, on disk if its argument is true."""
        self._incoming, self._outgoing, self._new_file, self._in_kernel = incoming, outgoing, new_file, in_kernel
        #: The peer fell silent, as opposed to hanging up.
        self.cut_off = False
        self._receiving, self._sending, self._next_to_send = threading.Lock(), threading.Lock(), threading.Lock()
        self._files: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        #: The files that are still to be sent. Taking one out ends its transfer.
        self._queued: dict[int, File] = {}
        #: The file that is coming in, and when its progress was last told.
        self._arrival, self._told = _Arrival(), 0.0
        self._hurried_until = 0.0
        self._buffer = memoryview(bytearray(CHUNK))
        incoming.settimeout(_BEAT if in_kernel else None)
        outgoing.settimeout(None)
        # What the system has taken can no longer be overtaken, so let it take little.
        _set_tcp_options(outgoing, {"TCP_NOTSENT_LOWAT": CHUNK})
        if not in_kernel:  # nothing is ever sent on this connection, so the probes never wait behind data
            incoming.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            _set_tcp_options(incoming, _KEEPALIVE)
        close_in_children(incoming, outgoing)
        threading.Thread(target=self._pump, name="nbddp-files", daemon=True).start()

    def send(self, message: m.Message, files: Sequence[File] = ()) -> None:
        if isinstance(message, m.Segment):
            self._queued[message.id] = files[0]
            self._files.put(message.id)
            return
        if isinstance(message, m.Signal) and message.how == "kill":
            self._hurried_until = time.monotonic() + _SILENCE_AT_A_KILL + _BEAT
        self._heed(message)
        body = m.encode(message)
        self._write(_HEADER.pack(_Frame.MESSAGE, 0, len(body)) + body)

    def receive(self) -> tuple[m.Message, list[File]]:
        try:
            with self._receiving:
                while not (received := self._take_frame()):
                    pass
                return received
        except BaseException:
            self.close()
            raise

    def receive_within(self, seconds: float) -> m.Message:
        """The next message. The channel is closed if none comes in time."""
        timer = threading.Timer(seconds, self.close)
        timer.start()
        try:
            return self.receive()[0]
        finally:
            timer.cancel()

    def close(self) -> None:
        self._files.put(None)
        for end in (self._incoming, self._outgoing):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(end, socket.SHUT_RDWR)  # an SSLSocket's own would switch encryption off first
        with self._receiving, self._sending:
            self._incoming.close()
            self._outgoing.close()
        self._queued.clear()
        self._arrival = _Arrival()

    def _heed(self, message: m.Message) -> None:
        if isinstance(message, m.Cancel | m.DropSegments):
            for number in message.ids:
                self._queued.pop(number, None)

    def _write(self, frame: bytes | memoryview) -> None:
        # Locks are not fair. Without the first, the thread that sends a file could take the second again and again.
        with self._next_to_send:
            self._sending.acquire()
        try:
            self._outgoing.sendall(frame)
        finally:
            self._sending.release()

    def _pump(self) -> None:
        """Send the queued files, one after another. A node that has none to send beats instead."""
        try:
            while True:
                try:
                    number = self._files.get(timeout=None if self._in_kernel else _BEAT)
                except queue.Empty:
                    self._write(_HEADER.pack(_Frame.BEAT, 0, 0))
                    continue
                if number is None:
                    return
                self._send_file(number)
        except OSError:
            self.close()

    def _send_file(self, number: int) -> None:
        if (file := self._queued.get(number)) is None:  # cancelled before its turn
            return
        size, done = os.fstat(file.fd).st_size, 0
        frame = memoryview(bytearray(CHUNK))
        self._write(_HEADER.pack(_Frame.OPEN, number, size))
        while done < size and number in self._queued:
            count = os.preadv(file.fd, [frame[_HEADER.size :]], done)
            if not count:
                raise OSError("a segment has shrunk")
            _HEADER.pack_into(frame, 0, _Frame.CHUNK, number, count)
            self._write(frame[: _HEADER.size + count])
            done += count
        if done == size:
            self._queued.pop(number, None)
        self._write(_HEADER.pack(_Frame.DONE if done == size else _Frame.DROP, number, 0))

    def _take_frame(self) -> tuple[m.Message, list[File]] | None:
        kind, number, size = _HEADER.unpack(self._read(self._buffer[: _HEADER.size]))
        arrival = self._arrival
        if kind == _Frame.MESSAGE:
            message = m.decode(self._read(memoryview(bytearray(size))))
            self._heed(message)
            return message, []
        if kind in (_Frame.DONE, _Frame.DROP):
            self._arrival = _Arrival()
            return (m.Segment(number), [arrival.file]) if kind == _Frame.DONE and arrival.file else None
        data = self._read(self._buffer[: size if kind == _Frame.CHUNK else 0])
        try:
            if kind == _Frame.OPEN:
                arrival.file = self._new_file(size >= _CHECK_ROOM_FROM and size > free_memory() // 2)
            while data and arrival.file:
                count = os.pwrite(arrival.file.fd, data, arrival.size)
                data, arrival.size = data[count:], arrival.size + count
        except OSError as error:
            arrival.file = None  # the rest of its chunks are read and thrown away
            return m.Stored(number, str(error)), []
        if kind == _Frame.CHUNK and time.monotonic() - self._told >= _PROGRESS_EVERY:
            self._told = time.monotonic()
            return m.Arriving(number, arrival.size), []
        return None

    def _read(self, target: memoryview) -> memoryview:
        # Silence is counted in waits, not by the clock: time in which this process did not run is not the peer's fault.
        rest, waits = target, 0
        while rest:
            try:
                count = self._incoming.recv_into(rest)
            except TimeoutError:
                waits += 1
                limit = _SILENCE_AT_A_KILL if time.monotonic() < self._hurried_until else SILENCE
                if self._in_kernel and waits * _BEAT < limit:
                    continue
                self.cut_off = True
                raise
            if not count:
                raise EOFError("the peer hung up")
            rest, waits = rest[count:], 0
        return target


def _set_tcp_options(connection: socket.socket, options: dict[str, int]) -> None:
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

"""Segments that go from one node to another, so that the kernel need not send them to each.

A transfer has threads and a TLS connection of its own. The sender listens only until that one peer has connected.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Collection, Mapping

from nbddp._objects.buffers.mappings import new_file
from nbddp._protocol import messages as m
from nbddp._protocol import tls
from nbddp._protocol.channel import File
from nbddp._protocol.network import NetworkChannel

_TO_CONNECT = 30


class Peers:
    def __init__(self, identity: tls.Identity) -> None:
        self._identity = identity
        #: The segments that are on their way here. Taking one out ends its transfer.
        self._awaited: set[int] = set()

    def offer(self, order: m.Offer, files: Mapping[int, File]) -> m.Offered:
        try:
            listener = socket.create_server((order.address, 0))
        except OSError:
            return m.Offered(order.certificate, 0)
        wanted = {number: files[number] for number in order.ids}
        answer = m.Offered(order.certificate, listener.getsockname()[1])
        threading.Thread(target=self._send, args=(listener, order.certificate, wanted), daemon=True).start()
        return answer

    def _send(self, listener: socket.socket, peer: str, files: dict[int, File]) -> None:
        with contextlib.suppress(OSError, EOFError):  # the receiver reports any fault
            with listener:
                pair = tls.accept(self._identity.context(peer, server=True), listener, _TO_CONNECT)
            channel = NetworkChannel(*pair, new_file, in_kernel=False)
            for number, file in files.items():
                channel.send(m.Segment(number), [file])
            channel.receive()  # until the peer hangs up

    def collect(self, order: m.Collect, deliver: Callable[[m.Message, list[File]], None]) -> None:
        self._awaited.update(order.ids)
        threading.Thread(target=self._receive, args=(order, deliver), daemon=True).start()

    def cancel(self, ids: Collection[int]) -> None:
        self._awaited.difference_update(ids)

    def _receive(self, order: m.Collect, deliver: Callable[[m.Message, list[File]], None]) -> None:
        try:
            pair = tls.dial(self._identity.context(order.certificate, server=False), order.address, order.port)
            with contextlib.closing(NetworkChannel(*pair, new_file, in_kernel=True)) as channel:
                while not self._awaited.isdisjoint(order.ids):
                    message, files = channel.receive()
                    if isinstance(message, m.Segment | m.Stored):
                        self._awaited.discard(message.id)
                    if isinstance(message, m.Segment | m.Stored | m.Arriving):
                        deliver(message, files)
        except (OSError, EOFError) as error:
            for number in self._awaited.intersection(order.ids):
                deliver(m.Stored(number, f"it could not be had from the node at {order.address} ({error})"), [])

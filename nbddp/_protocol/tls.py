"""Mutual TLS 1.3 between the kernel and one node. Runs on both.

Each side makes its own key, which never leaves its process, and trusts exactly one certificate: the other side's.
So only public certificates pass through a launcher, and a stranger is turned away before anything is decoded.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import secrets
import socket
import ssl
import tempfile
import threading
import time
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_TO_NODE, _TO_KERNEL, _WELCOME = b">", b"<", b"+"
_HANDSHAKE = 10
_STRANGERS_AT_ONCE = 64


class Pair(NamedTuple):
    """One connection for each direction, because an `SSLSocket` cannot be read and written at once."""

    incoming: ssl.SSLSocket
    outgoing: ssl.SSLSocket


class Identity:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"nbddp-{secrets.token_hex(8)}")])
        # The key lasts as long as the pool. The dates are wide so that no node's clock matters.
        dates = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)
        builder = x509.CertificateBuilder(name, name, self._key.public_key(), x509.random_serial_number(), *dates)
        self.certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    def context(self, peer: str, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=peer)
        if server:
            context.num_tickets = 0
        # `ssl` takes a key only from a file, so the file holds it under a password that is never written.
        password = secrets.token_hex(32).encode()
        locked = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile(prefix="nbddp-") as file:
            file.write(self._key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked))
            file.write(self.certificate.encode())
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context


def dial(context: ssl.SSLContext, address: str, port: int) -> Pair:
    """The kernel's side. Raises `OSError` if the node cannot be reached, or either side rejects the other."""
    with contextlib.ExitStack() as unless_done:
        ends = []
        for role in (_TO_KERNEL, _TO_NODE):
            plain = unless_done.enter_context(socket.create_connection((address, port), _HANDSHAKE))
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ends.append(end := unless_done.enter_context(context.wrap_socket(plain)))
            end.sendall(role)
            if end.recv(1) != _WELCOME:  # in TLS 1.3 a client learns only now whether it was accepted
                raise ConnectionError("the connection was turned down")
        unless_done.pop_all()
    return Pair(*ends)


def accept(context: ssl.SSLContext, listener: socket.socket, seconds: float, parent: int = 0) -> Pair:
    """The node's side. It gives up if `parent` ends. Handshakes run side by side, so a silent one blocks no other."""
    ends: dict[bytes, ssl.SSLSocket] = {}
    room = threading.Semaphore(_STRANGERS_AT_ONCE)

    def admit(plain: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_done:
            unless_done.enter_context(plain).settimeout(_HANDSHAKE)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end = unless_done.enter_context(context.wrap_socket(plain, server_side=True))
            if (role := end.recv(1)) in (_TO_NODE, _TO_KERNEL):
                end.sendall(_WELCOME)
                ends[role] = end
                unless_done.pop_all()
        room.release()

    deadline = time.monotonic() + seconds
    listener.settimeout(0.02)
    while len(ends) < 2:
        if time.monotonic() > deadline or parent not in (0, os.getppid()):
            raise TimeoutError("the kernel did not connect")
        if room.acquire(timeout=0.02):
            try:
                threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()
            except OSError:
                room.release()
    return Pair(ends[_TO_NODE], ends[_TO_KERNEL])

"""How a supervisor begins on a cluster's node: it listens on one address until its kernel has connected, then serves.

The port is closed as soon as the kernel is in. If no kernel comes, the process ends by itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from typing import Any

import psutil

from nbddp._node import supervisor
from nbddp._node.passing_on import Peers
from nbddp._objects.buffers.mappings import new_file
from nbddp._protocol import tls
from nbddp._protocol.network import NetworkChannel

_WAIT_FOR_KERNEL = 60


def main(order: dict[str, Any]) -> None:
    tempfile.tempdir = order["folder"]
    try:
        identity = tls.Identity()
        context = identity.context(order["certificate"], server=True)
        address = choose_address(order["address"], order["interface"], order["toward"])
        with socket.create_server((address, 0)) as listener:
            answer = {"address": address, "port": listener.getsockname()[1], "certificate": identity.certificate}
            print(json.dumps(answer), flush=True)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the launcher reads that one line, and hangs up
            pair = tls.accept(context, listener, _WAIT_FOR_KERNEL, order["parent"])
        supervisor.serve(NetworkChannel(*pair, new_file, in_kernel=False), order["parent"], Peers(identity))
    finally:
        shutil.rmtree(order["folder"], ignore_errors=True)


def choose_address(known: str, interface: str, toward: str) -> str:
    """The interface's if one is named; else the one already known; else the likeliest to reach another node."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    own = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in up
    ]
    if interface:
        listed = ", ".join(f"{name} ({address})" for name, address in own)
        found = [address for name, address in own if name == interface]
        return found[0] if found else sys.exit(f"it has no interface {interface}, only {listed}")
    if known:
        return known
    likely = []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if toward:
            probe.connect((toward, 9))  # sends nothing: it only looks up the route
            likely.append(probe.getsockname()[0])
        else:
            likely.append(socket.gethostbyname(socket.gethostname()))
    outward = [address for _, address in own if not address.startswith("127.")]
    usable = [address for address in (*likely, *outward) if address in outward]
    return usable[0] if usable else sys.exit("it has no IPv4 address that another machine could reach")

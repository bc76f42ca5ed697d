"""What ipyparallel's `Client` does not tell in public. Runs in the kernel, and imports nothing until it is asked."""

from __future__ import annotations

from typing import Any

from nbddp._compat.features import Feature

CLOSED = Feature(
    "Recognising a closed client",
    "ipyparallel",
    "a client that has been closed is reported as engines that fail",
    needs=["ipyparallel:Client._closed"],
)


def is_closed(client: Any) -> bool:
    return CLOSED.holds and bool(client._closed)

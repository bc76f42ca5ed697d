"""What the kernel and a rank say to each other for the visual debugger, for widgets and for a profile."""

from __future__ import annotations

from typing import Any

from nbddp._protocol.messages.parts import Message

# Either way


class DebugProtocol(Message):
    """One message of the Debug Adapter Protocol, as JSON. The kernel sends none to have the rank stop no more."""

    cell: int
    body: str = ""


class WidgetMessage(Message):
    """What a widget on a rank and its model in the front end say to each other. `kind` is Jupyter's message type."""

    cell: int
    kind: str
    model: str
    data: dict[str, Any] = {}
    buffers: list[bytes] = []


# Rank to kernel


class Profiled(Message):
    """Once in a cell under `--profile`."""

    cell: int
    #: For each measured step, the seconds in each phase: by the GPU's clock if there is one, and by the host's.
    steps: list[dict[str, float]] = []
    on_host: list[dict[str, float]] = []
    #: When every step ended, in microseconds since 1970.
    ends: list[float] = []
    #: The seconds a step that the user's lines took outside communication, and those that they waited for the GPU.
    lines: list[tuple[str, int, str, float]] = []
    stalls: list[tuple[str, int, str, float]] = []
    peak_memory: int | None = None
    #: Trace events, as compressed JSON, on the same clock.
    trace: bytes = b""

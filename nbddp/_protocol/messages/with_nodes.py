"""What the kernel, a supervisor and its fork server say to each other."""

from __future__ import annotations

from typing import Literal

from nbddp._protocol.messages.parts import Message, RankSpec, Status

# Kernel to supervisor


class Configure(Message):
    """Start a fork server in this environment, in place of any other. The answer is `Inventory` or `Trouble`."""

    env: dict[str, str]
    fork: bool = True
    #: On another machine `env` adds to the node's own environment.
    extend: bool = False


class Preload(Message):
    """Import these in the fork server, so that new ranks have them already."""

    modules: list[str]
    env: dict[str, str] = {}


class Spawn(Message):
    ranks: list[RankSpec]


class Signal(Message):
    ranks: list[int]
    how: Literal["insist", "kill"]


class Gauge(Message):
    """Ask which of a cell's ranks have computed, read or written since the last time. The answer is `Gauged`."""

    cell: int


class Begin(Message):
    """Output from here on belongs to this cell."""

    cell: int
    ranks: list[int]
    show: list[int]
    #: How many ranks of the whole pool share the budget for output.
    shown: int


class ToRanks(Message):
    ranks: list[int]
    body: bytes
    segments: list[int] = []


class Segment(Message):
    """Comes with a file; travels both ways."""

    id: int


class GetSegment(Message):
    id: int


class DropSegments(Message):
    ids: list[int]


class Cancel(Message):
    """Stop sending these segments over the network, in either direction. Those that have arrived stay."""

    ids: list[int]


class ReadLog(Message):
    rank: int


# Supervisor to kernel


class Inventory(Message):
    gpus: int
    backends: list[str]
    torch: str
    #: Why ranks cannot be forked from this server, if so.
    unclean: str = ""
    hostname: str = ""
    cores: int = 1
    memory: int = 0
    folder: str = ""


class Trouble(Message):
    text: str


class Arriving(Message):
    """How much of a segment has crossed the network."""

    id: int
    size: int


class Stored(Message):
    """A segment has crossed the network whole, or there was no room for it."""

    id: int
    error: str = ""


class Spawned(Message):
    pids: list[int]


class Notice(Message):
    text: str
    cell: int = 0


class FromRanks(Message):
    """One message that all of these ranks sent alike."""

    ranks: list[int]
    body: bytes


class Output(Message):
    cell: int
    #: Rank, kind, and whole lines. A "bar" is a line that is still being redrawn, and "bar_done" its last form.
    parts: list[tuple[int, Literal["stdout", "stderr", "bar", "bar_done"], str]]


class Statuses(Message):
    statuses: list[Status]


class Gauged(Message):
    cell: int
    working: list[int]
    idle: list[int]


class Exited(Message):
    rank: int
    code: int
    #: What faulthandler wrote.
    stack: str = ""
    out_of_memory: bool = False
    last_output: str = ""


class LogText(Message):
    text: str
    path: str
    left_out: int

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
    """Before ranks are spawned: import these, so that they have them already. It is passed on to the fork server."""

    modules: list[str]
    env: dict[str, str] = {}


class Spawn(Message):
    """Start these ranks, each of which then says `Ready`. It is passed on to the fork server with their files."""

    ranks: list[RankSpec]


class Signal(Message):
    """When messages have not ended a rank's cell, or the rank has to go."""

    ranks: list[int]
    how: Literal["insist", "kill"]


class Gauge(Message):
    """While a cell is being ended: which ranks have computed, read or written since the last time? See `Gauged`."""

    cell: int


class Begin(Message):
    """Just before a `Run`. Output from here on belongs to this cell."""

    cell: int
    ranks: list[int]
    show: list[int]
    #: How many ranks of the whole pool share the budget for output.
    shown: int
    #: These ranks join a cell that is running already.
    late: bool = False


class ToRanks(Message):
    """The envelope of every message for ranks. Each gets the files of these segments with it."""

    ranks: list[int]
    body: bytes
    segments: list[int] = []


class Segment(Message):
    """Comes with its file: to a node whose ranks will need it, or back as the answer to `GetSegment`."""

    id: int


class GetSegment(Message):
    """When the kernel wants a segment that a rank has written."""

    id: int


class Offer(Message):
    """To a node that has these segments: listen for the node with this certificate, and send them to it."""

    ids: list[int]
    address: str
    certificate: str


class Offered(Message):
    """The answer to `Offer`. With no port, it could not listen."""

    certificate: str
    port: int


class Collect(Message):
    """To the node that an `Offer` was for. It tells of each segment as if the kernel had sent it."""

    ids: list[int]
    address: str
    port: int
    certificate: str


class DropSegments(Message):
    """When no record needs these any more."""

    ids: list[int]


class Cancel(Message):
    """Stop sending these segments over the network, in either direction. Those that have arrived stay."""

    ids: list[int]


class ReadLog(Message):
    """For `%ddp log`. The answer is `LogText`."""

    rank: int


class DebugLog(Message):
    """On connecting, and when the setting changes.

    The supervisor passes it on to the fork server and to each rank, also as their first message, with the name that
    they go by in the log and a file for their records.
    """

    on: bool
    role: str = ""


# Supervisor to kernel


class DebugRecord(Message):
    """While the debug log is on: a record of the supervisor, the fork server or a rank."""

    role: str
    pid: int
    time: float
    logger: str
    level: int
    text: str


class Inventory(Message):
    """The fork server has imported torch, or has become unclean. The supervisor adds the fields from `hostname` on."""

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
    """In place of `Inventory`: the fork server ended before it had imported torch."""

    text: str


class Arriving(Message):
    """Ten times a second during a transfer: how much of a segment has crossed the network."""

    id: int
    size: int


class Stored(Message):
    """A segment has crossed the network whole, or there was no room for it."""

    id: int
    error: str = ""


class Spawned(Message):
    """From the fork server, and only as far as the supervisor: the answer to `Spawn`."""

    pids: list[int]


class Notice(Message):
    """A line for the user, at any time. A rank sends it too, with the number of its cell."""

    text: str
    cell: int = 0
    #: It is said once in the notebook's life, and not once in each cell.
    once: bool = False


class FromRanks(Message):
    """The envelope of every message from ranks but `Status`. All of these ranks sent it alike."""

    ranks: list[int]
    body: bytes


class Output(Message):
    """While a cell runs, and before anything that must be shown after these lines."""

    cell: int
    #: Rank, kind, and whole lines. A "bar" is a line that is still being redrawn, and "bar_done" its last form.
    parts: list[tuple[int, Literal["stdout", "stderr", "bar", "bar_done"], str]]


class Statuses(Message):
    """A few times a second while a cell runs."""

    statuses: list[Status]


class Gauged(Message):
    """The answer to `Gauge`. A rank that has not been gauged before in this cell is in neither list."""

    cell: int
    working: list[int]
    idle: list[int]


class Exited(Message):
    """A rank's process has ended. All that it sent or printed has come before this."""

    rank: int
    code: int
    #: What faulthandler wrote.
    stack: str = ""
    out_of_memory: bool = False
    last_output: str = ""


class LogText(Message):
    """The answer to `ReadLog`."""

    text: str
    path: str
    left_out: int

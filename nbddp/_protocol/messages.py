"""Every message between the kernel, a node's supervisor, its fork server and its ranks.

Messages about a cell carry its number, so that a late one cannot land in the next cell.
"""

from __future__ import annotations

from typing import Any, Literal, Union

import msgspec

from nbddp._protocol.records import Key, Place


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


# Parts of messages


class Frame(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    #: Numbered source lines around `line`.
    context: tuple[tuple[int, str], ...] = ()

    @property
    def code(self) -> str:
        return dict(self.context).get(self.line, "").strip()


class Failure(msgspec.Struct):
    """An exception as data, since some cannot be unpickled. `frames` are the user's alone."""

    type_name: str
    text: str
    frames: list[Frame] = []
    cause: Failure | None = None
    explicit_cause: bool = False
    #: A cure that only the rank could work out.
    hint: str = ""


class Wait(msgspec.Struct, frozen=True):
    """The communication that a rank is blocked in."""

    operation: str
    group: str
    members: tuple[int, ...]
    #: Its number among the group's collectives; 0 for sends, receives and the making of a group.
    sequence: int = 0
    peers: tuple[int, ...] = ()
    detail: str = ""
    #: Nothing is flowing: the process uses no CPU although its backend would.
    idle: bool = False


State = Literal["starting", "receiving", "running", "waiting", "breakpoint", "input", "returning", "done", "failed"]


class Status(Message):
    cell: int
    rank: int
    state: State
    stack: list[Frame] = []
    wait: Wait | None = None
    #: For each group, the kinds of its latest collectives by number. Given by ranks that wait or have ended.
    issued: dict[str, dict[int, str]] = {}
    #: Open progress bars, outermost first, and how far the outermost is, from 0 to 1.
    bars: list[str] = []
    progress: float | None = None
    #: Steps a second, from a bar or from `log`.
    rate: float | None = None
    #: The share of recent samples in which the rank was inside a collective.
    waiting_share: float = 0.0
    metrics: dict[str, list[float]] = {}
    # The supervisor fills these in.
    cpu: float | None = None
    memory: int | None = None
    gpu_load: float | None = None
    gpu_memory: int | None = None
    gpu_capacity: int | None = None


class Group(msgspec.Struct, frozen=True, order=True):
    name: str
    members: tuple[int, ...]
    backend: str


class RankSpec(msgspec.Struct):
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node: int
    nodes: int
    device: str
    threads: int
    run_id: str
    #: This node's address as the other nodes see it.
    address: str = "127.0.0.1"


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
    how: Literal["interrupt", "insist", "kill"]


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


# Kernel to rank


class Listen(Message):
    """Rank 0 opens a new store for the ranks to meet at, and answers `Listening`."""


class Join(Message):
    address: str
    port: int
    backend: str
    world_size: int
    #: Subgroups to make again.
    groups: list[Group] = []
    #: The arguments with which the notebook registered the backend, pickled.
    plugin: bytes = b""


class Run(Message):
    cell: int
    mode: Literal["cell", "call", "debug"]
    source: str = ""
    file: str = ""
    changes: bytes = b""
    #: Where to look for changes afterwards, apart from the names that the cell binds.
    roots: list[str] = []
    #: The attributes that the cell uses, some of which may be submodules.
    attributes: list[str] = []
    #: Names that nbddp provides in this cell, and how: see `_notebook.provided`.
    provided: dict[str, str] = {}
    ambient: dict[str, bytes] = {}
    guards: list[str] = []
    strict: bool = False
    #: Count samples and losses, for `--compare`.
    measure: bool = False
    threads: int = 0
    future_flags: int = 0
    #: The cell began with `%%time`.
    timed: bool = False


class Forget(Message):
    keys: list[Key]


class Rename(Message):
    """Call these objects what rank 0 calls its own."""

    keys: dict[int, int]


class Fetch(Message):
    """Write these objects' blobs into segments numbered from `first_segment`; the answer is `Fetched`."""

    keys: list[Key]
    digests: list[bytes]
    first_segment: int
    on_disk: bool = False


class Supply(Message):
    """The answer to `Need`."""

    changes: bytes


class Hold(Message):
    """Pause before the next collective. The answer, `Held`, says how far the rank is."""

    cell: int


class Release(Message):
    """Let a paused rank go on to its next collective, stop it where it is, or leave it to a signal."""

    cell: int
    action: Literal["go", "stop", "signal"]


class Abort(Message):
    """Break the groups, to free whatever is blocked in a collective."""

    cell: int


class Passable(Message):
    """`owner` has the prompt for this breakpoint; other ranks pass it by. With no owner, all do."""

    cell: int
    place: str
    owner: int | None


class Answer(Message):
    text: str | None
    error: str = ""


class Shown(Message):
    """The supervisor has put a display in its place among the rank's lines."""


# Rank to kernel


class Ready(Message):
    pid: int
    gpu_id: str = ""


class Listening(Message):
    port: int


class Joined(Message):
    failure: Failure | None = None


class Failed(Message):
    cell: int
    failure: Failure
    #: Stopped by nbddp, or left through the debugger, rather than by an error of its own.
    kind: Literal["error", "interrupted", "quit"] = "error"


class Report(Message):
    """A rank's last word on a cell."""

    cell: int
    received: bool
    changes: bytes = b""
    ambient: dict[str, bytes] = {}
    #: The subgroups that this rank is in, if they have changed.
    groups: list[Group] | None = None
    #: The groups cannot be used again.
    broken: bool = False
    #: It has DDP wrappers, which a failure may have left in the middle of a step.
    wrappers: bool = False
    #: An abort may have left garbage in GPU memory.
    suspect: bool = False
    #: How many collectives each group has seen.
    counts: dict[str, int] = {}


class Fetched(Message):
    places: dict[bytes, Place] = {}
    error: str = ""


class Need(Message):
    cell: int
    names: list[str]


class Held(Message):
    cell: int
    paused: bool
    counts: dict[str, int]


class Display(Message):
    cell: int
    kind: Literal["display", "update", "clear", "result", "warning"]
    data: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    display_id: str = ""


class Evidence(Message):
    cell: int
    key: str
    value: str
    if_same: str = ""
    if_different: str = ""


class AtBreakpoint(Message):
    cell: int
    place: str
    #: `torch.distributed.breakpoint(rank)` asked for this very rank.
    chosen: bool = False


class Ask(Message):
    cell: int
    prompt: str
    kind: Literal["input", "password", "debugger", "text"]
    #: What the debugger printed since its last prompt.
    text: str = ""


_ANY = Union[tuple(Message.__subclasses__())]  # type: ignore[valid-type]  # noqa: UP007
encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(_ANY)


def decode(data: bytes | bytearray | memoryview) -> Message:
    message: Message = _decoder.decode(data)
    return message


def printable(text: str) -> str:
    """Text that can be encoded: lone surrogates, which Python allows in a string, are spelt out."""
    return text.encode(errors="backslashreplace").decode()

"""What the kernel and a rank say to each other, through the rank's supervisor."""

from __future__ import annotations

from typing import Any, Literal

from nbddp._protocol.messages.parts import Calls, Condition, Failure, Group, Message, TrackerCall
from nbddp._protocol.records import Key, Place

# Kernel to rank


class Listen(Message):
    """Before each `Join`: rank 0 opens a new store for the ranks to meet at, and answers `Listening`."""


class Join(Message):
    """After a start, or when the group has been broken: form a new one. The answer is `Joined`."""

    address: str
    port: int
    backend: str
    world_size: int
    #: Subgroups to make again.
    groups: list[Group] = []
    #: The arguments with which the notebook registered the backend, pickled.
    plugin: bytes = b""


class Run(Message):
    """Take these changes and run a cell. Exactly one `Report` answers it, unless the rank dies."""

    cell: int
    mode: Literal["cell", "call", "debug", "map"]
    source: str = ""
    file: str = ""
    changes: bytes = b""
    #: Where to look for changes afterwards, apart from the names that the cell binds.
    roots: list[str] = []
    #: The attributes that the cell uses, some of which may be submodules.
    attributes: list[str] = []
    #: Names that nbddp provides in this cell, and how: see `_rules.provided`.
    provided: dict[str, str] = {}
    ambient: dict[str, bytes] = {}
    guards: list[str] = []
    strict: bool = False
    #: Count samples and losses, for `--compare`.
    measure: bool = False
    threads: int = 0
    future_flags: int = 0
    #: The lines of `%%time` and `%%capture` that the cell began with, without their percent signs.
    under: list[str] = []
    #: The rank whose values come back.
    lead: int = 0
    #: For a map: that of each rank's group of one.
    backend: str = ""
    background: bool = False
    profile: bool = False
    detect_nan: bool = False
    #: For the lead, if the visual debugger is on: what to ask of debugpy first, as JSON.
    debug: str = ""
    #: The rank whose widgets the front end gets.
    widgets: int | None = None


class Peek(Message):
    """At any moment of a background run: copy a variable. `Returned` answers it, with segments as for `Fetch`."""

    cell: int
    name: str
    first_segment: int


class Forget(Message):
    """When the kernel no longer keeps these records."""

    keys: list[Key]


class Rename(Message):
    """After a `Report`: call these objects what rank 0 calls its own."""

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
    """The first step in ending a cell: pause before the next collective. `Held` answers how far the rank is."""

    cell: int


class Release(Message):
    """After `Hold`: go on to the next collective, or stop there; be interrupted anywhere; or be ended by force."""

    cell: int
    action: Literal["go", "stop", "interrupt", "force"]


class StopIsDue(Message):
    """To ranks that are `Deferring`, in place of a stop: save a checkpoint at the next boundary, and defer no more."""

    cell: int


class Abort(Message):
    """When a cell will not end otherwise: break the groups, to free whatever is blocked in a collective."""

    cell: int


class Leave(Message):
    """When the rank is ended on purpose: end as Python would at its exit."""


class Passable(Message):
    """The rank need not ask at this breakpoint again, unless it is `owner`. An empty place stands for all."""

    cell: int
    place: str
    owner: int | None


class Answer(Message):
    """The answer to `Ask` or to `AtBreakpoint`."""

    text: str | None
    error: str = ""


class Shown(Message):
    """From the supervisor, for each `Display`: it has been put in its place among the rank's lines."""


# Rank to kernel


class Ready(Message):
    """Once, when the rank has claimed its device and can take orders."""

    pid: int
    gpu_id: str = ""


class Listening(Message):
    """The answer to `Listen`."""

    port: int


class Joined(Message):
    """The answer to `Join`. It also comes in place of `Ready`, if the rank could not claim its device."""

    failure: Failure | None = None


class Failed(Message):
    """As soon as the cell's code has raised, and so before the `Report`."""

    cell: int
    failure: Failure
    #: Stopped by nbddp, or left through the debugger, rather than by an error of its own. "fatal" is an error that
    #: has left CUDA unusable: the process ends next, with no report.
    kind: Literal["error", "interrupted", "quit", "fatal"] = "error"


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
    condition: Condition = Condition.CLEAN
    #: The steps that its GPU made, for each optimizer. The one that stepped last comes last.
    steps: list[int] = []
    calls: dict[str, Calls] = {}
    #: Why it can hand over its results and do nothing else: the cell's code would not end, or an abort broke its CUDA.
    abandoned: Literal["stuck", "cuda"] | None = None
    #: How many collectives each group has seen.
    counts: dict[str, int] = {}


class Fetched(Message):
    """The answer to `Fetch`. The segments' files come with it, and stay with the supervisor."""

    places: dict[bytes, Place] = {}
    error: str = ""


class Need(Message):
    """In the middle of a cell, for variables that the cell did not seem to read. The rank waits for `Supply`."""

    cell: int
    names: list[str]


class Deferring(Message):
    """A checkpoint asks that a stop wait this long for the next boundary between batches. With 0, no longer."""

    cell: int
    seconds: float


class Held(Message):
    """The answer to `Hold`."""

    cell: int
    paused: bool
    counts: dict[str, int]


class Display(Message):
    """When the cell shows something, or a warning is given."""

    cell: int
    kind: Literal["display", "update", "clear", "result", "warning"]
    data: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    display_id: str = ""


class Evidence(Message):
    """When a guard wants a value compared among the ranks. The kernel gives the notice once all have sent theirs."""

    cell: int
    key: str
    value: str
    if_same: str = ""
    if_different: str = ""
    topic: str = ""


class Logged(Message):
    """From another machine: lines for one of the notebook's log files."""

    path: str
    text: str


class Tracked(Message):
    """A few times a second: calls for the notebook's trackers, and the names that are new among what was logged."""

    cell: int
    calls: list[TrackerCall]
    names: list[str]
    #: False from a rank whose calls are dropped.
    counted: bool


class AtBreakpoint(Message):
    """At a breakpoint. The rank waits for an `Answer` that says whether it gets the prompt."""

    cell: int
    place: str
    #: `torch.distributed.breakpoint(rank)` asked for this very rank.
    chosen: bool = False


class Ask(Message):
    """At `input()` or the debugger's prompt; the rank waits for the `Answer`. With "text", pdb has gone on."""

    cell: int
    prompt: str
    kind: Literal["input", "password", "debugger", "text"]
    #: What the debugger printed since its last prompt; and if that is a value for `ranks`, its digest.
    text: str = ""
    digest: str = ""
    #: How many frames up the debugger has moved.
    depth: int = 0
    #: It has gone on by `next` or its like, and will soon ask again.
    is_stepping: bool = False

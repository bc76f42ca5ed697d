"""The base of all messages, and what they are made of."""

from __future__ import annotations

import enum
from typing import Literal

import msgspec


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """Every direct subclass can be sent, and is known by its name."""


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
    #: Nothing is flowing: the process uses no CPU although its backend would, or its GPU should long have finished.
    idle: bool = False
    #: The operation with all that the ranks must agree on, as far as the backend records it.
    call: str = ""


class Condition(enum.IntEnum):
    """How far a rank's models and optimizers can be trusted after a cell. The lowest is the best."""

    CLEAN = 0
    REWOUND = 1  # to the last step that its GPU finished; its other variables had run ahead
    TORN = 2  # it failed in the middle of an optimizer's update
    SPOILT = 3


class Calls(msgspec.Struct):
    """The collectives that a rank made in one NCCL group during a cell, which NCCL itself never compares."""

    members: tuple[int, ...]
    #: How many the group has seen in all, and the latest of them by number.
    count: int
    latest: dict[int, str]
    #: The number of the first that had to be aborted.
    aborted_from: int | None = None


State = Literal["starting", "receiving", "running", "waiting", "breakpoint", "input", "returning", "done", "failed"]


class Status(Message):
    """From a rank, a few times a second while a cell runs. Its supervisor gathers them into `Statuses`."""

    cell: int
    rank: int
    state: State
    stack: list[Frame] = []
    wait: Wait | None = None
    #: For each group, the kinds of its latest collectives by number. Given by ranks that wait or have ended.
    issued: dict[str, dict[int, str]] = {}
    #: How far the outermost progress bar is, from 0 to 1.
    progress: float | None = None
    #: Steps a second, from a bar or from `log`.
    rate: float | None = None
    #: The share of recent samples in which the rank was inside a collective.
    waiting_share: float = 0.0
    metrics: dict[str, list[float]] = {}
    #: While the cell is being ended: the work that its GPU is doing, in words.
    gpu_work: str = ""
    # The supervisor fills these in.
    cpu: float | None = None
    memory: int | None = None
    gpu_load: float | None = None
    gpu_memory: int | None = None
    gpu_capacity: int | None = None


class TrackerCall(msgspec.Struct, array_like=True):
    """What to call it in a notice; its function and arguments, pickled; and the tensors among those."""

    what: str
    data: bytes
    tensors: bytes


class Group(msgspec.Struct, frozen=True, order=True):
    """A subgroup that a cell made, with what it takes to make it again."""

    name: str
    members: tuple[int, ...]
    backend: str


class RankSpec(msgspec.Struct):
    """Who a rank is. It is fixed for the life of the process."""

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
    #: Variables that are read when the first group is made, and that the pool has chosen.
    env: dict[str, str] = {}

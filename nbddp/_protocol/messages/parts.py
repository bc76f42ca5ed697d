"""The base of all messages, and what they are made of."""

from __future__ import annotations

from typing import Literal

import msgspec


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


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

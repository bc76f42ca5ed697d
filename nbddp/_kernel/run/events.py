"""What a run tells its listeners, in the order that it happened. They are called on the thread that drives the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbddp._protocol import messages as m


@dataclass(frozen=True)
class Printed:
    #: Each is a rank, a stream's name or "bar" or "bar_done", and whole lines.
    parts: Sequence[tuple[int, str, str]]


@dataclass(frozen=True)
class Displayed:
    rank: int
    display: m.Display
    now: float


@dataclass(frozen=True)
class DebuggerSaid:
    ranks: Sequence[int]
    text: str


@dataclass(frozen=True)
class Relayed:
    """What the run itself has no use for."""

    rank: int
    message: m.DebugProtocol | m.WidgetMessage | m.Profiled


@dataclass(frozen=True)
class Prompting:
    """The run is about to block on the user's input."""


@dataclass(frozen=True)
class RankEnded:
    rank: int


@dataclass(frozen=True)
class Stopping:
    """The run is being ended early. This comes again at each turn of the loop."""

    pressed: bool
    #: The ranks that it still waits for, each with what it is doing.
    working: dict[int, str]
    seconds: float


@dataclass(frozen=True)
class Tick:
    """A turn of the loop is over. One comes at least four times a second."""

    now: float
    #: A rank's results have just come in, so the run may be about to end.
    reported: bool


@dataclass(frozen=True)
class Ended:
    """The last event, however the run ended."""


Event = Printed | Displayed | DebuggerSaid | Relayed | Prompting | RankEnded | Stopping | Tick | Ended
Listener = Callable[[Event], None]

"""What is known about a running cell, for views to draw. The cell's loop writes it; views only read it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nbddp._protocol.messages import State, Status

Outcome = Literal["running", "done", "failed", "stopped"]


@dataclass
class Row:
    rank: int
    node: str
    device: str
    state: State | Literal["stopped"] = "starting"
    #: The rank's latest report on itself, a few times a second. None in a cell's first moments.
    status: Status | None = None
    #: Where it is in the user's code, such as "In[3]:7  loss.backward()".
    line: str = ""
    #: Its innermost progress bar, as text.
    bar: str = ""
    #: When it ended, by `time.monotonic()`.
    ended: float | None = None
    #: Its latest lines of output.
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=12))


@dataclass
class Board:
    rows: dict[int, Row] = field(default_factory=dict)
    backend: str = ""
    outcome: Outcome = "running"
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    #: What `nbddp.log` recorded: for each name, the means over ranks so far. The sequences only grow.
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: One sentence about the cell as a whole, such as who waits for whom.
    remark: str = ""
    #: A transfer under way: what is moving, the bytes done and the bytes in all.
    transfer: tuple[str, int, int] | None = None

    def elapsed(self, row: Row | None = None) -> float:
        return ((row and row.ended) or self.ended or time.monotonic()) - self.started

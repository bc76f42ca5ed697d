"""What is known of a run, for views to draw. Runs in the kernel. The run writes it; views read it."""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nbddp._protocol.messages import State, Status

Outcome = Literal["running", "done", "failed", "stopped"]
RowState = State | Literal["stopped"]
_RECENT_LINES = 12


@dataclass
class Row:
    rank: int
    node: str
    device: str
    state: RowState = "starting"
    #: The rank's latest report on itself, a few times a second. None in a cell's first moments.
    status: Status | None = None
    #: Where it is in the user's code, such as "In[3]:7  loss.backward()".
    line: str = ""
    #: Its innermost progress bar, as text.
    bar: str = ""
    #: When it ended, by `time.monotonic()`.
    ended: float | None = None
    #: Its latest lines of output.
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_LINES))


@dataclass
class Items:
    """Of a map. An item is known by its place among `values`."""

    values: Sequence[object]
    done: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    #: By rank.
    running: dict[int, int] = field(default_factory=dict)
    #: What `nbddp.log` recorded, by name and by item.
    curves: dict[str, dict[int, array[float]]] = field(default_factory=dict)


@dataclass
class Board:
    rows: dict[int, Row] = field(default_factory=dict)
    backend: str = ""
    outcome: Outcome = "running"
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    #: What `nbddp.log` recorded: for each name, the means over ranks so far. The sequences only grow.
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: For the names that were logged with `step=`: the step of each value, or NaN where it had none.
    axes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: One sentence about the cell as a whole, such as who waits for whom.
    remark: str = ""
    #: A transfer under way: what is moving, the bytes done and the bytes in all.
    transfer: tuple[str, int, int] | None = None
    items: Items | None = None

    def note_output(self, parts: Iterable[tuple[int, str, str]]) -> None:
        for rank, kind, text in parts:
            row = self.rows[rank]
            if kind == "bar":
                row.bar = text.rpartition("▸")[2].strip()
                continue
            row.recent.extend(line[:300] for line in text[-4000:].splitlines()[-_RECENT_LINES:])
            if kind == "bar_done":
                row.bar = text.splitlines()[-1]

    def elapsed(self, row: Row | None = None) -> float:
        return ((row and row.ended) or self.ended or time.monotonic()) - self.started

"""Says who waits for whom once a wait has grown long. Pure. It is only a remark: `deadlocks` decides on hangs."""

from __future__ import annotations

from collections.abc import Mapping

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.run.deadlocks import missing
from nbddp._kernel.run.places import place_of
from nbddp._protocol.messages import Status

LONG = 30


class LongWaits:
    def __init__(self) -> None:
        #: For each rank that waits: in which call, and since when.
        self._since: dict[int, tuple[object, float]] = {}

    def note(self, status: Status, now: float) -> None:
        wait = status.wait
        if wait is None:
            self._since.pop(status.rank, None)
            return
        call = wait.group, wait.sequence, wait.operation
        if status.rank not in self._since or self._since[status.rank][0] != call:
            self._since[status.rank] = call, now

    def restart(self) -> None:
        self._since.clear()

    def remark(self, statuses: Mapping[int, Status], now: float) -> str:
        groups: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        for rank, (_, since) in sorted(self._since.items()):
            wait = statuses[rank].wait
            if wait and now - since >= LONG:
                absent = missing(rank, wait, statuses)
                busy = tuple(other for other in absent if other not in statuses or not statuses[other].wait)
                groups.setdefault((wait.operation, busy), []).append(rank)
        parts = []
        for (operation, busy), ranks in groups.items():
            part = f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} in {operation}"
            if busy:
                part += f" for {name_ranks(busy)}"
                if busy[0] in statuses and statuses[busy[0]].stack:
                    part += f" (at {place_of(statuses[busy[0]].stack)})"
            parts.append(part)
        return "; ".join(parts)

"""Holds a first press of the stop button back while a checkpoint saves the run at its next boundary. It has no I/O."""

from __future__ import annotations

from collections.abc import Collection


class Deferral:
    def __init__(self, ranks: Collection[int]) -> None:
        #: By rank: how long it has asked a stop to wait.
        self._patience = dict.fromkeys(ranks, 0.0)
        self.since: float | None = None

    def hear(self, rank: int, seconds: float) -> None:
        self._patience[rank] = seconds

    def presses(self, new: int, now: float, is_ending: bool) -> int:
        """How many take effect now, when there are `new` ones."""
        held = self.since is not None
        since = now if self.since is None else self.since
        if new + held == 1 and not is_ending and now - since < min(self._patience.values()):
            self.since = since
            return 0
        self.since = None
        return new + held

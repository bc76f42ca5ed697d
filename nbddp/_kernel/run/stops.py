"""Which ranks stop at a breakpoint, and which of them has the prompt.

A place's *owner* is the first rank if that gets there, and otherwise one that has waited there in vain. Ranks that make
the same visit there as the owner stop with it, until it goes on. A rank that makes a visit alone passes by.
"""

from __future__ import annotations

from collections import Counter

from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.run.state_machine import Machine
from nbddp._protocol import messages as m

#: How long a rank waits for the owner; and after how long the owner's status is sure to be newer than its arrival.
_PATIENCE, _FRESH = 5.0, 0.6
#: A place, and which visit to it.
Stop = tuple[str, int]
POST_MORTEM: Stop = ("", 0)


class Stops:
    def __init__(self, pool: Pool, machine: Machine, post_mortem_on: int | None) -> None:
        self._pool, self._machine, self._lead = pool, machine, min(machine.ranks)
        self._owners: dict[str, int] = {}
        self._visits: Counter[tuple[int, str]] = Counter()
        self._arrived: dict[int, tuple[Stop, float]] = {}
        #: Where each rank has last stopped; who has each stop's prompt; and the stops from which that has gone on.
        self.of: dict[int, Stop] = {}
        self.holders: dict[Stop, int] = {}
        self.left: set[Stop] = set()
        if post_mortem_on is not None:
            self.of, self.holders = dict.fromkeys(machine.ranks, POST_MORTEM), {POST_MORTEM: post_mortem_on}

    def arrive(self, rank: int, message: m.AtBreakpoint, now: float) -> None:
        self._visits[rank, message.place] += 1
        self._arrived[rank] = (message.place, self._visits[rank, message.place]), now
        if message.chosen or rank == self._lead:
            self._owners[message.place] = rank

    def decide(self, now: float) -> None:
        for rank, (stop, since) in sorted(self._arrived.items(), key=lambda a: self._owners.get(a[1][0][0]) != a[0]):
            place, visit = stop
            owner = self._owners.get(place, self._lead)
            is_behind = rank != owner and self._visits[owner, place] < visit
            if is_behind and not self.is_out(owner, now - since):
                continue
            del self._arrived[rank]
            if self._owners.setdefault(place, rank) == rank:
                self.holders[stop] = rank
                self.left.discard(stop)
            elif is_behind:
                self._pool.tell([rank], m.Passable(self._machine.cell, place, owner))
            stops = stop in self.holders and (self.holders[stop] == rank or stop not in self.left)
            self.of.update({rank: stop} if stops else {})
            self._pool.tell([rank], m.Answer("" if stops else None))

    def is_out(self, owner: int, waited: float) -> bool:
        status = self._machine.statuses.get(owner)
        state = status.state if status and waited >= _FRESH else None
        return (
            owner not in self._machine.running or state == "waiting" or (waited >= _PATIENCE and state != "breakpoint")
        )

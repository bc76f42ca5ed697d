"""How a cell is ended early, as a state machine with no I/O: what the ranks show and the time go in, steps come out.

Invariants:
- The steps escalate (pause together, interrupt, break the groups, insist, force, kill), and each goes only to the ranks
  that the one before did not end.
- A step that can cost work waits for as long as a rank shows progress. So a cell ends unless a rank works for ever,
  and a second press ends that too.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from nbddp._protocol import messages as m

Reason = Literal["failure", "stop", "timeout", "deadlock", "quit"]
Step = Literal["interrupt", "abort", "insist"]

#: The earliest time of each step, in seconds from the reason. After a failure, the others get a moment to fail alike.
_SCHEDULES: dict[Reason, dict[Step, float]] = {
    "failure": {"interrupt": 0.25, "abort": 0.4, "insist": 1.5},
    "stop": {"interrupt": 0.7, "abort": 1.2, "insist": 1.9},
    "deadlock": {"interrupt": 0, "abort": 0.05, "insist": 1.5},
}
_SCHEDULES["timeout"], _SCHEDULES["quit"] = _SCHEDULES["stop"], _SCHEDULES["deadlock"]
#: After a failure, the schedule waits this long at most for ranks that have yet to begin the cell.
_TO_BEGIN = 2.0
#: How long a rank that shows no progress is given, and how long after that to hand over its state.
PATIENCE, _LAST_CHANCE = 10.0, 2.5
_ASK_EVERY, _GAUGE_EVERY = 0.03, 0.15


@dataclass
class Command:
    ranks: list[int]
    what: m.Message | Literal["insist", "kill"]


@dataclass
class Standing:
    """The ranks that have yet to report."""

    pending: list[int]
    #: Those that may still be in the user's code, and those of them that have left it by an exception.
    running: list[int]
    unwound: Collection[int]
    #: For each that shows progress: what it is doing, in words.
    working: dict[int, str]
    #: Those that are not known to have begun the user's code.
    late: list[int]


@dataclass
class Ending:
    cell: int
    ranks: Collection[int]
    left_out: Collection[int]
    reason: Reason
    since: float
    #: The user has pressed stop twice.
    impatient: bool = False
    steps: set[Step] = field(default_factory=set)
    held: dict[int, m.Held] = field(default_factory=dict)
    killed: set[int] = field(default_factory=set)
    #: By rank: when it last showed progress, and when it was forced to hand over its state.
    _progress: dict[int, float] = field(default_factory=dict)
    _forced: dict[int, float] = field(default_factory=dict)
    _insisted: set[int] = field(default_factory=set)
    _waited: float = 0.0
    _asked: float = 0.0
    _gauged: float = 0.0

    def commands(self, ranks: Standing, now: float) -> list[Command]:
        if self.impatient:
            return self._kill(ranks.pending)
        self._progress.update(dict.fromkeys(ranks.working, now))
        if self.reason == "failure" and ranks.late and not self.steps:
            self._waited = min(now - self.since, _TO_BEGIN)
        due = {step for step, after in _SCHEDULES[self.reason].items() if now - self.since - self._waited >= after}
        commands = []
        if "interrupt" not in self.steps:
            commands += self._interrupt(ranks) if due else self._pause_together(ranks, now)
        if "abort" in due - self.steps:
            commands += self._abort(ranks, now)
        if "insist" in due:
            commands += self._insist(ranks)
        commands += self._give_up(ranks, now)
        if now - self._gauged >= _GAUGE_EVERY:
            self._gauged = now
            commands.append(Command(ranks.pending, m.Gauge(self.cell)))
        return [command for command in commands if command.ranks]

    def _pause_together(self, ranks: Standing, now: float) -> list[Command]:
        """Try to stop every rank just before the same collective, which leaves the groups whole."""
        if self.reason not in ("stop", "timeout"):
            return []
        if len(ranks.running) < len(self.ranks) or ranks.unwound or len(self.ranks) == 1:
            return self._interrupt(ranks)
        commands = []
        if len(self.held) == len(self.ranks):
            held, self.held = self.held, {}
            behind = [rank for rank, own in held.items() if any(_lags(own, other) for other in held.values())]
            if not behind and all(own.paused for own in held.values()):
                self.steps.add("interrupt")
                return [Command(list(self.ranks), m.Release(self.cell, "stop"))]
            commands.append(Command([rank for rank in behind if held[rank].paused], m.Release(self.cell, "go")))
        if now - self._asked >= _ASK_EVERY:
            self._asked = now
            commands.append(Command(list(self.ranks), m.Hold(self.cell)))
        return commands

    def _interrupt(self, ranks: Standing) -> list[Command]:
        self.steps.add("interrupt")
        return [Command([r for r in ranks.running if r not in ranks.unwound], m.Release(self.cell, "interrupt"))]

    def _abort(self, ranks: Standing, now: float) -> list[Command]:
        """Not while a rank works: the collective that the others wait in may be the end of a step that it finishes."""
        slow_to_report = set(ranks.running) <= set(ranks.unwound) and now - self.since - self._waited < 1
        if not ranks.running or slow_to_report or not ranks.working.keys().isdisjoint(ranks.running):
            return []
        self.steps.add("abort")
        self._progress.update(dict.fromkeys(ranks.running, now))  # until now they may only have waited for another
        return [Command([*self.ranks, *self.left_out], m.Abort(self.cell))]

    def _insist(self, ranks: Standing) -> list[Command]:
        """Once is enough: a rank goes on insisting by itself. One that is past the cell may hang in `__getstate__`."""
        stalled = set(ranks.pending) - ranks.working.keys() if self.reason in ("stop", "timeout") else set()
        chosen = sorted({*ranks.running, *stalled} - self._insisted)
        self._insisted.update(chosen)
        return [Command(chosen, "insist")]

    def _give_up(self, ranks: Standing, now: float) -> list[Command]:
        may_be_waiting = () if "abort" in self.steps else ranks.running
        idle = {r: now - self._progress.get(r, self.since) for r in ranks.pending if r not in may_be_waiting}
        stalled = [rank for rank, seconds in idle.items() if seconds >= PATIENCE and rank not in self._forced]
        self._forced.update(dict.fromkeys(stalled, now))
        lost = [r for r, since in self._forced.items() if min(now - since, idle.get(r, 0)) >= _LAST_CHANCE]
        return [Command(stalled, m.Release(self.cell, "force")), *self._kill(lost)]

    def _kill(self, ranks: list[int]) -> list[Command]:
        chosen = sorted(set(ranks) - self.killed)
        self.killed.update(chosen)
        return [Command(chosen, "kill")] if chosen else []


def _lags(own: m.Held, other: m.Held) -> bool:
    return any(other.counts.get(group, 0) > count for group, count in own.counts.items())

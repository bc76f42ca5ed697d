"""The life of a cell, as a state machine with no I/O: events and the time go in, and commands come out.

Invariants:
- A cell ends when each of its ranks has reported or is gone, and never before.
- The first reason to end it early is the reason: what goes wrong after that is a consequence.
- Ending it early escalates on a fixed schedule (pause together, interrupt, break the groups, insist, kill), and each
  step goes only to the ranks that the step before did not end. So it always ends.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from nbddp._notebook.diagnosis import Deadlock, diagnose
from nbddp._protocol import messages as m

Reason = Literal["failure", "stop", "timeout", "deadlock", "quit"]
Step = Literal["interrupt", "abort", "insist", "kill"]

#: Seconds from the reason to each step. After a failure, the others get a moment to fail alike.
_SCHEDULES: dict[Reason, dict[Step, float]] = {
    "failure": {"interrupt": 0.25, "abort": 0.4, "insist": 1.5, "kill": 5},
    "stop": {"interrupt": 0.7, "abort": 1.2, "insist": 1.9, "kill": 3.4},
    "deadlock": {"interrupt": 0, "abort": 0.05, "insist": 1.5, "kill": 4},
}
_SCHEDULES["timeout"], _SCHEDULES["quit"] = _SCHEDULES["stop"], _SCHEDULES["deadlock"]
_ASK_EVERY = 0.03
_FRESH = 1.5
#: How long a verdict must stand. A stall is the weakest evidence, and on several machines may be the network's.
_SURE_AFTER = {"stalled": 5.0}
_VICTIM = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|pair closure|Read error|Socket (closed|unexpectedly closed)"
    r"|communicator was aborted|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes|connectFullMesh"
    r"|^nbddp.first: the block failed on rank"
)


@dataclass
class Command:
    ranks: list[int]
    what: m.Message | Literal["interrupt", "insist", "kill"]


@dataclass
class Machine:
    cell: int
    ranks: Collection[int]
    left_out: Collection[int] = ()
    deadline: float | None = None
    diagnosing: bool = True
    one_machine: bool = True
    reason: Reason | None = None
    deadlock: Deadlock | None = None
    #: What went wrong by itself, in the order of arrival; and the errors that only followed from that.
    faults: list[tuple[int, m.Failure | m.Exited]] = field(default_factory=list)
    victims: dict[int, m.Failure] = field(default_factory=dict)
    #: The exception that a rank was in the middle of handling when it was ended, as in `finally: barrier()`.
    handling: dict[int, m.Failure] = field(default_factory=dict)
    #: Where each rank was when it was ended.
    places: dict[int, list[m.Frame]] = field(default_factory=dict)
    killed: dict[int, m.Exited | None] = field(default_factory=dict)
    reports: dict[int, m.Report] = field(default_factory=dict)
    statuses: dict[int, m.Status] = field(default_factory=dict)
    unwound: set[int] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    steps: set[Step] = field(default_factory=set)
    _since: float = 0.0
    _heard: dict[int, float] = field(default_factory=dict)
    _held: dict[int, m.Held] = field(default_factory=dict)
    _asked: float = 0.0
    _verdict: tuple[Deadlock | None, float] = (None, 0.0)
    _impatient: bool = False

    @property
    def pending(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.reports and rank not in self.gone]

    @property
    def running(self) -> list[int]:
        """The pending ranks that may still be in the user's code."""
        ended = ("returning", "done", "failed")
        return [rank for rank in self.pending if rank not in self.statuses or self.statuses[rank].state not in ended]

    def end(self, reason: Reason, now: float) -> None:
        if self.reason is None:
            self.reason, self._since = reason, now
            self.places = {rank: status.stack for rank, status in self.statuses.items() if rank in self.running}

    def press(self, now: float) -> None:
        self._impatient = self.reason is not None and (self.reason == "stop" or now - self._since > 1)
        self.end("stop", now)

    def hear(self, rank: int, message: m.Message, now: float) -> None:
        if rank not in self.ranks:
            return
        match message:
            case m.Status():
                self.statuses[rank], self._heard[rank] = message, now
            case m.Held():
                self._held[rank] = message
            case m.Report():
                self.reports[rank] = message
            case m.Failed():
                self._failed(rank, message, now)
            case m.Exited() if rank in self.killed:
                self.gone.add(rank)
                self.killed[rank] = message
            case m.Exited():
                self.gone.add(rank)
                if self.reason in (None, "failure"):
                    self.faults.append((rank, message))
                else:
                    self.killed[rank] = message
                self.end("failure", now)

    def _failed(self, rank: int, failed: m.Failed, now: float) -> None:
        self.unwound.add(rank)
        failure = failed.failure
        self.end("quit" if failed.kind == "quit" else "failure", now)
        if failed.kind == "quit" or (failed.kind == "interrupted" and "interrupt" in self.steps):
            cause = failure.cause
            while cause and (cause.type_name == "KeyboardInterrupt" or _VICTIM.search(cause.text)):
                cause = cause.cause
            self.handling.update({rank: cause} if cause else {})
            innermost = failure
            while innermost.cause and innermost.type_name != "KeyboardInterrupt":
                innermost = innermost.cause
            self.places[rank] = innermost.frames or self.places.get(rank, [])
        elif _VICTIM.search(failure.text) or "abort" in self.steps:
            self.victims[rank] = failure
            self.places.setdefault(rank, failure.frames)
        else:
            self.faults.append((rank, failure))

    def commands(self, now: float) -> list[Command]:
        if self.reason is None and self.deadline is not None and now >= self.deadline:
            self.end("timeout", now)
        if self.reason is None and self.diagnosing:
            self._watch(now)
        if self.reason is None:
            return []
        due = [step for step, after in _SCHEDULES[self.reason].items() if now - self._since >= after]
        commands = self._pause_together(now) if not due and self.reason in ("stop", "timeout") else []
        for step in ["kill"] if self._impatient else due:
            if step not in self.steps or step == "kill":
                commands += self._take(step, now)  # type: ignore[arg-type]
        return commands

    def _take(self, step: Step, now: float) -> list[Command]:
        running = self.running
        if step == "abort" and not set(running) - self.unwound and now - self._since < 1:
            return []  # they may only be slow to report
        self.steps.add(step)
        if step == "interrupt":
            ranks = [rank for rank in running if rank not in self.unwound]
            return [Command(ranks, m.Release(self.cell, "signal")), Command(ranks, "interrupt")]
        if step == "abort":
            if not running:
                self.steps.discard(step)
            return [Command([*self.ranks, *self.left_out], m.Abort(self.cell))] if running else []
        stopped = self.reason in ("stop", "timeout")
        if step == "insist":
            return [Command(self.pending if stopped else running, "insist")]
        # A rank that is saving its results is spared for as long as it shows signs of life.
        silent = [rank for rank in self.pending if now - self._heard.get(rank, 0) > _FRESH * (1 if stopped else 20)]
        ranks = sorted(set(self.pending if self._impatient else [*running, *silent]) - self.killed.keys())
        self.killed.update(dict.fromkeys(ranks))
        return [Command(ranks, "kill")] if ranks else []

    def _pause_together(self, now: float) -> list[Command]:
        """Try to stop every rank just before the same collective, which leaves the groups whole."""
        if "interrupt" in self.steps:
            return []
        if len(self.running) < len(self.ranks) or self.unwound or len(self.ranks) == 1:
            return self._take("interrupt", now)
        commands = []
        if len(self._held) == len(self.ranks):
            held, self._held = self._held, {}
            behind = [rank for rank, own in held.items() if any(_lags(own, other) for other in held.values())]
            if not behind and all(own.paused for own in held.values()):
                self.steps.add("interrupt")
                return [Command(list(self.ranks), m.Release(self.cell, "stop"))]
            commands.append(Command([rank for rank in behind if held[rank].paused], m.Release(self.cell, "go")))
        if now - self._asked >= _ASK_EVERY:
            self._asked = now
            commands.append(Command(list(self.ranks), m.Hold(self.cell)))
        return commands

    def _watch(self, now: float) -> None:
        running = self.running
        ended = [rank for rank in self.ranks if rank not in running]
        known = all(now - self._heard.get(rank, -_FRESH - 1) <= _FRESH for rank in running) and all(
            rank in self.statuses and self.statuses[rank].state in ("returning", "done") for rank in ended
        )
        verdict = diagnose(self.statuses, running, self.left_out) if known else None
        if verdict is None or self._verdict[0] is None or _essence(verdict) != _essence(self._verdict[0]):
            self._verdict = (verdict, now)
        elif now - self._verdict[1] >= _SURE_AFTER.get(verdict.cause, 1.5) * (
            1 if self.one_machine or verdict.cause != "stalled" else 12
        ):
            self.deadlock = verdict
            self.end("deadlock", now)

    @property
    def groups_intact(self) -> bool:
        """Whether the next cell can use the same groups: nobody is gone, and all have made the same collectives."""
        counts = [report.counts for report in self.reports.values()]
        agree = all(own.get(name, count) == count for own in counts for name, count in counts[0].items())
        return "abort" not in self.steps and not self.gone and (self.reason is None or (agree and not self.left_out))


def _lags(own: m.Held, other: m.Held) -> bool:
    return any(other.counts.get(group, 0) > count for group, count in own.counts.items())


def _essence(verdict: Deadlock) -> object:
    return verdict.cause, [
        (rank, wait.group, wait.sequence, wait.operation, wait.peers) for rank, wait, _ in verdict.waits
    ]

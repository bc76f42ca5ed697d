"""The life of a cell, as a state machine with no I/O: events and the time go in, and commands come out.

Invariants:
- A cell ends when each of its ranks has reported or is gone, and never before.
- The first reason to end it early is the reason: what goes wrong after that is a consequence.
- From then on, `ending` decides the steps.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from nbddp._kernel.run.deadlocks import Deadlock, diagnose, missing
from nbddp._kernel.run.ending import Command, Ending, Reason, Standing
from nbddp._protocol import messages as m

#: For how many seconds a rank's status is taken to hold.
_FRESH = 1.5
#: The errors that a rank gets only because another has failed.
_VICTIM = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|pair closure|Read error|Socket (closed|unexpectedly closed)"
    r"|communicator was aborted|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes|connectFullMesh"
    r"|^nbddp.first: the block failed on rank"
)


@dataclass
class Machine:
    cell: int
    ranks: Collection[int]
    left_out: Collection[int] = ()
    deadline: float | None = None
    diagnosing: bool = True
    one_machine: bool = True
    ending: Ending | None = None
    presses: int = 0
    deadlock: Deadlock | None = None
    #: What went wrong by itself, in the order of arrival; and the errors that only followed from that.
    faults: list[tuple[int, m.Failure | m.Exited]] = field(default_factory=list)
    victims: dict[int, m.Failure] = field(default_factory=dict)
    #: The exception that a rank was in the middle of handling when it was ended, as in `finally: barrier()`.
    handling: dict[int, m.Failure] = field(default_factory=dict)
    #: Where each rank was when it was ended.
    places: dict[int, list[m.Frame]] = field(default_factory=dict)
    #: The ranks that were killed to end the cell, each with its end once that is known.
    killed: dict[int, m.Exited | None] = field(default_factory=dict)
    reports: dict[int, m.Report] = field(default_factory=dict)
    statuses: dict[int, m.Status] = field(default_factory=dict)
    #: The ranks that have left the user's code by an exception, and those whose process has ended.
    unwound: set[int] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    #: The ranks whose CUDA became unusable. They have said why, and end by themselves.
    broken: set[int] = field(default_factory=set)
    _heard: dict[int, float] = field(default_factory=dict)
    #: The ranks that their supervisors last found neither computing, reading nor writing.
    _idle: set[int] = field(default_factory=set)
    #: The latest diagnosis, and since when it has stood.
    _verdict: tuple[Deadlock | None, float] = (None, 0.0)

    @property
    def reason(self) -> Reason | None:
        return self.ending.reason if self.ending else None

    def _has_taken(self, step: str) -> bool:
        return self.ending is not None and step in self.ending.steps

    @property
    def pending(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.reports and rank not in self.gone]

    @property
    def running(self) -> list[int]:
        """The pending ranks that may still be in the user's code."""
        ended = ("returning", "done", "failed")
        return [rank for rank in self.pending if rank not in self.statuses or self.statuses[rank].state not in ended]

    def working(self, now: float) -> dict[int, str]:
        """The pending ranks that show progress, each with what it is doing."""
        return {rank: work for rank in self.pending if (work := self._work_of(rank, now))}

    def _work_of(self, rank: int, now: float) -> str:
        status = self._fresh_status(rank, now)
        if status and status.gpu_work:
            return status.gpu_work
        if status and (wait := status.wait):  # its CPU says nothing, since CUDA spins while it waits
            hopeless = self.deadlock or self.gone or wait.idle or missing(rank, wait, self.statuses)
            return "" if hopeless or self._has_taken("abort") else f"a {wait.operation} that is under way"
        if rank in self._idle:
            return ""
        return "a call that is still at work" if rank in self.running else "its results"

    def end(self, reason: Reason, now: float) -> None:
        if self.ending is None:
            self.ending = Ending(self.cell, self.ranks, self.left_out, reason, now)
            self.places = {rank: status.stack for rank, status in self.statuses.items() if rank in self.running}

    def press(self, now: float) -> None:
        self.end("stop", now)
        assert self.ending is not None
        self.presses += 1
        self.ending.impatient = self.presses > 1

    def gauged(self, message: m.Gauged) -> None:
        self._idle = self._idle.difference(message.working).union(message.idle)

    def hear(self, rank: int, message: m.Message, now: float) -> None:
        if rank not in self.ranks:
            return
        match message:
            case m.Status():
                self.statuses[rank], self._heard[rank] = message, now
            case m.Held() if self.ending:
                self.ending.held[rank] = message
            case m.Report():
                self.reports[rank] = message
            case m.Failed():
                self._failed(rank, message, now)
            case m.Exited() if rank in self.broken:
                self.gone.add(rank)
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
        if failed.kind == "fatal":
            self._broke(rank, failure)
        elif failed.kind == "quit" or (failed.kind == "interrupted" and self._has_taken("interrupt")):
            cause = failure.cause
            while cause and (cause.type_name == "KeyboardInterrupt" or _VICTIM.search(cause.text)):
                cause = cause.cause
            if cause:
                self.handling[rank] = cause
            innermost = failure
            while innermost.cause and innermost.type_name != "KeyboardInterrupt":
                innermost = innermost.cause
            self.places[rank] = innermost.frames or self.places.get(rank, [])
        elif _VICTIM.search(failure.text) or self._has_taken("abort"):
            self.victims[rank] = failure
            self.places.setdefault(rank, failure.frames)
        else:
            self.faults.append((rank, failure))

    def _broke(self, rank: int, failure: m.Failure) -> None:
        """CUDA reports a fault late, by whatever call comes next, and that call's own error may not name it."""
        self.broken.add(rank)
        own = next((f for r, f in self.faults if r == rank and isinstance(f, m.Failure)), self.victims.pop(rank, None))
        failure.frames = own.frames if own else self.places.get(rank, [])
        others = [fault for fault in self.faults if fault[0] != rank]
        is_consequence = self._has_taken("abort") and others == self.faults  # of the garbage that the abort let in
        self.faults = [*others, (rank, failure)] if is_consequence else [(rank, failure), *others]

    def commands(self, now: float) -> list[Command]:
        if self.reason is None and self.deadline is not None and now >= self.deadline:
            self.end("timeout", now)
        if self.reason is None and self.diagnosing:
            self._watch(now)
        if self.ending is None:
            return []
        begun = self.unwound | {r for r, status in self.statuses.items() if status.state != "receiving"}
        late = [rank for rank in self.running if rank not in begun]
        standing = Standing(self.pending, self.running, self.unwound, self.working(now), late)
        commands = self.ending.commands(standing, now)
        self.killed.update(dict.fromkeys(self.ending.killed - self.killed.keys()))
        return commands

    def _watch(self, now: float) -> None:
        running = self.running
        ended = [rank for rank in self.ranks if rank not in running]
        fresh = all(self._fresh_status(rank, now) for rank in running)
        ended_well = all(rank in self.statuses and self.statuses[rank].state in ("returning", "done") for rank in ended)
        verdict = diagnose(self.statuses, running, self.left_out) if fresh and ended_well else None
        if verdict is None or self._verdict[0] is None or _essence(verdict) != _essence(self._verdict[0]):
            self._verdict = (verdict, now)
        elif now - self._verdict[1] >= self._sure_after(verdict):
            self.deadlock = verdict
            self.end("deadlock", now)

    def _sure_after(self, verdict: Deadlock) -> float:
        """How long a verdict must stand. A stall is the weakest evidence, and between machines may be the network's."""
        if verdict.cause != "stalled":
            return 1.5
        return 5.0 if self.one_machine else 60.0

    def _fresh_status(self, rank: int, now: float) -> m.Status | None:
        return self.statuses[rank] if rank in self._heard and now - self._heard[rank] <= _FRESH else None

    @property
    def groups_intact(self) -> bool:
        """Whether the next cell can use the same groups: nobody is gone, and all have made the same collectives."""
        counts = [report.counts for report in self.reports.values()]
        agree = all(own.get(name, count) == count for own in counts for name, count in counts[0].items())
        whole = not self._has_taken("abort") and not self.gone
        whole = whole and len({own.get("groups made") for own in counts}) <= 1  # or they would name the next one apart
        return whole and (self.reason is None or (agree and not self.left_out))


def _essence(verdict: Deadlock) -> object:
    return verdict.cause, [
        (rank, wait.group, wait.sequence, wait.operation, wait.peers) for rank, wait, _ in verdict.waits
    ]

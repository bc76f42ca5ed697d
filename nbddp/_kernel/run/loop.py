"""The one loop that runs a cell: it feeds events to the state machine and the views, and carries out the commands."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from nbddp._kernel.advice import failures
from nbddp._kernel.pool.nodes import Event
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.run.curves import Curves
from nbddp._kernel.run.progress import Board
from nbddp._kernel.run.prompts import Prompts
from nbddp._kernel.run.state_machine import Machine
from nbddp._kernel.views.output import OutputView
from nbddp._kernel.views.stopping import Stopping
from nbddp._protocol import messages as m

_LONG_WAIT = 30
_GIVE_UP_AFTER_KILL = 3
#: While ranks only train, each needless waking takes a core from one of them.
_CALM_WAIT = 0.25


class Loop:
    def __init__(
        self, pool: Pool, machine: Machine, board: Board, output: OutputView, stopping: Stopping, can_ask: bool
    ) -> None:
        self._stopping = stopping
        self._pool, self._machine, self._board, self._output = pool, machine, board, output
        self._prompts = Prompts(pool, machine, can_ask, output.debugger_text)
        self.curves = Curves()
        #: What the ranks offered for comparison, by key and rank.
        self.evidence: dict[str, dict[int, str]] = {}
        self.supply: Callable[[int, list[str]], None] = lambda rank, names: None
        self.redraw: Callable[[bool], None] = lambda force: None
        self._waiting_since: dict[int, tuple[object, float]] = {}
        self._said_who_waits = False
        self._killed_at: float | None = None

    def run(self) -> None:
        pool, machine = self._pool, self._machine
        for rank in set(machine.ranks) - pool.alive:
            machine.hear(rank, m.Exited(rank, -signal.SIGKILL), time.monotonic())
        now = stirred = time.monotonic()
        while machine.pending:
            if event := pool.nodes.next(0.02 if machine.reason else 0.05 if now - stirred < 1 else _CALM_WAIT):
                self._take(event, time.monotonic())
            now = time.monotonic()
            stirred = now if event and not isinstance(event.message, m.Statuses) else stirred
            for _ in range(pool.nodes.button.take()):
                machine.press(now)
            self._command(now)
            if machine.ending:
                in_code = {rank: work for rank, work in machine.working(now).items() if rank in machine.running}
                self._stopping.update(machine.presses > 0, in_code, now - machine.ending.since)
            self._prompts.decide(now)
            self._output.flush(now)
            if not event or not isinstance(event.message, m.Report):
                self.redraw(False)
            if pool.nodes.is_quiet and (question := self._prompts.next_question()):
                self._ask(*question)

    def _command(self, now: float) -> None:
        pool, machine = self._pool, self._machine
        for command in machine.commands(now):
            if isinstance(command.what, m.Gauge):
                for node in pool.by_node(command.ranks):
                    node.link.send(command.what)
            elif isinstance(command.what, m.Message):
                pool.tell(command.ranks, command.what)
            else:
                pool.signal(command.ranks, command.what)
                self._killed_at = now if command.what == "kill" else self._killed_at
        overdue = self._killed_at and now - self._killed_at > _GIVE_UP_AFTER_KILL
        if overdue and (undead := machine.killed.keys() & machine.pending):
            pool.give_up_on(undead)  # the supervisor does not answer, or a driver will not let go of a rank
            machine.gone.update(set(machine.pending) - pool.alive)

    def _ask(self, rank: int, ask: m.Ask) -> None:
        self._board.rows[rank].state = "breakpoint" if ask.kind == "debugger" else "input"
        self._output.flush(None)
        self.redraw(True)
        began = time.monotonic()
        try:
            self._prompts.ask(rank, ask)
        except KeyboardInterrupt:
            self._machine.press(time.monotonic())
        if self._machine.deadline is not None:  # the time at a prompt is the user's
            self._machine.deadline += time.monotonic() - began
        self._waiting_since.clear()

    def _take(self, event: Event, now: float) -> None:
        machine, message = self._machine, event.message
        if getattr(message, "cell", machine.cell) != machine.cell:
            return
        match message:
            case None:
                for rank in set(machine.ranks) - self._pool.alive - machine.gone:
                    lost = m.Failure("NodeLost", f"the supervisor on {event.node.name} ended or was cut off")
                    machine.hear(rank, m.Failed(machine.cell, lost), now)
                    machine.gone.add(rank)
                    self._end_row(rank, "failed", now)
            case m.Exited():
                machine.hear(message.rank, message, now)
                self._end_row(message.rank, "stopped" if message.rank in machine.killed else "failed", now)
            case m.Output():
                self._output.lines(message.parts)
            case m.Statuses():
                self._take_statuses([status for status in message.statuses if status.cell == machine.cell], now)
            case m.Gauged():
                machine.gauged(message)
            case m.Notice() if event.ranks:
                self._pool.nodes.say(message.text)
            case m.Evidence():
                self._weigh(event.ranks[0], message)
            case m.Display():
                self._output.display(event.ranks[0], message, now)
            case m.Need():
                self.supply(event.ranks[0], message.names)
            case _:
                for rank in event.ranks:
                    machine.hear(rank, message, now)
                    self._prompts.hear(rank, message, now)
                    if isinstance(message, m.Report):
                        blamed = any(culprit == rank for culprit, _ in machine.faults)
                        self._end_row(
                            rank, "failed" if blamed else "stopped" if rank in machine.unwound else "done", now
                        )

    def _end_row(self, rank: int, state: str, now: float) -> None:
        self._output.ended(rank)
        if row := self._board.rows.get(rank):
            row.state, row.ended = state, now  # type: ignore[assignment]

    def _take_statuses(self, statuses: list[m.Status], now: float) -> None:
        for status in statuses:
            self._machine.hear(status.rank, status, now)
            self.curves.add(status.rank, status.metrics)
            row = self._board.rows[status.rank]
            if row.ended is None and status.state not in ("done", "failed"):
                row.state = status.state
                if status.state != "returning":
                    row.status, row.line = status, failures.place_of(status.stack)
            what = status.wait and (status.wait.group, status.wait.sequence, status.wait.operation)
            if self._waiting_since.get(status.rank, (None,))[0] != what or not what:
                self._waiting_since[status.rank] = (what, now)
        self.curves.update()
        self._board.curves = self.curves.so_far
        long = [rank for rank, (what, since) in self._waiting_since.items() if what and now - since >= _LONG_WAIT]
        self._board.remark = failures.who_waits(long, self._machine.statuses) if long else ""
        if long and not self._said_who_waits:
            self._said_who_waits = True
            self._pool.nodes.say(f"for {_LONG_WAIT} s now, {self._board.remark}. The cell goes on.")

    def _weigh(self, rank: int, evidence: m.Evidence) -> None:
        values = self.evidence.setdefault(evidence.key, {})
        values.setdefault(rank, evidence.value)
        text = evidence.if_same if len(set(values.values())) == 1 else evidence.if_different
        if text and len(values) == len(self._machine.ranks) > 1:
            self._pool.nodes.say(text)

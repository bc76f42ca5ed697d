"""The one loop that drives a run: messages go to the state machine, and its commands to the pool.

It runs on whichever thread calls it, and needs no signal. It returns once every rank has reported or is gone.
"""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from nbddp._integrations.trackers.delivery import Courier
from nbddp._kernel.pool.nodes import Event
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.run import events, long_waits
from nbddp._kernel.run.curves import Curves
from nbddp._kernel.run.deferral import Deferral
from nbddp._kernel.run.places import place_of
from nbddp._kernel.run.progress import Board, RowState
from nbddp._kernel.run.prompts import Prompts
from nbddp._kernel.run.state_machine import Machine
from nbddp._process_state import log_settings
from nbddp._protocol import messages as m

_log = logging.getLogger(__name__)
_GIVE_UP_AFTER_KILL = 3
#: The longest sleep: while the run is being ended, soon after a message, and while ranks only train. In the last case
#: each needless waking takes a core from one of them.
_WHILE_ENDING, _WHILE_BUSY, _WHILE_CALM = 0.02, 0.05, 0.25


class Steward(Protocol):
    """Has its own dealings with the ranks of a run, as a map does."""

    def begin(self) -> None: ...

    def take(self, event: Event) -> bool:
        """Sees each event first, and returns whether the run is to be spared it."""


class Attendant(Protocol):
    """Has the input box, for a run on another thread."""

    def is_there(self) -> bool: ...

    def attend(self, prompt: Callable[[], None]) -> bool:
        """Returns whether the prompt was answered."""


class Loop:
    def __init__(
        self,
        pool: Pool,
        machine: Machine,
        board: Board,
        emit: events.Listener,
        supply: Callable[[int, list[str]], None],
        can_ask: bool,
        trackers: Courier,
        post_mortem_on: int | None = None,
    ) -> None:
        self._pool, self._machine, self._board, self._emit, self._supply = pool, machine, board, emit, supply
        self._prompts = Prompts(pool, machine, can_ask, emit, post_mortem_on)
        self._trackers, self._deferral = trackers, Deferral(machine.ranks)
        self._waits = long_waits.LongWaits()
        self._said_who_waits = False
        self._topics: set[str] = set()  # on which a comparison has led to a notice
        self._unanswered_since: float | None = None
        self._killed_at: float | None = None
        self.curves = Curves()
        #: What the ranks offered for comparison, by key and rank.
        self.evidence: dict[str, dict[int, str]] = {}

    def run(self, take_presses: Callable[[], int], steward: Steward | None, attendant: Attendant | None) -> None:
        pool, machine = self._pool, self._machine
        if steward:
            steward.begin()
        now = stirred = time.monotonic()
        for rank in set(machine.ranks) - pool.alive:
            machine.hear(rank, m.Exited(rank, -signal.SIGKILL), now)
        while machine.pending:
            sleep = _WHILE_BUSY if now - stirred < 1 else _WHILE_CALM
            event = pool.nodes.next(_WHILE_ENDING if machine.reason else sleep)
            if event and not (steward and steward.take(event)):
                self._take(event, time.monotonic())
            before, now = now, time.monotonic()
            if any(status.state == "breakpoint" for status in machine.statuses.values()):
                self._leave_out(now - before)
            if event and not isinstance(event.message, m.Statuses):
                stirred = now
            self._press(take_presses(), now)
            self._command(now)
            if machine.ending:
                in_code = {rank: work for rank, work in machine.working(now).items() if rank in machine.running}
                self._emit(events.Stopping(machine.presses > 0, in_code, now - machine.ending.since))
            self._prompts.decide(now)
            self._emit(events.Tick(now, reported=event is not None and isinstance(event.message, m.Report)))
            if pool.nodes.is_quiet and (question := self._prompts.next_question()):  # after all that was printed
                self._ask(*question, attendant)
                now = time.monotonic()
        self._forward_curves(over=True)
        self._trackers.finish(take_presses)

    def _press(self, presses: int, now: float) -> None:
        machine, deferral = self._machine, self._deferral
        for _ in range(deferral.presses(presses, now, machine.reason is not None)):
            machine.press(now)
        if deferral.since is not None:
            if presses:
                self._pool.tell(machine.ranks, m.StopIsDue(machine.cell))
            self._emit(events.Stopping(True, dict.fromkeys(machine.ranks, "a checkpoint"), now - deferral.since))

    def _forward_curves(self, over: bool) -> None:
        if self._trackers.log_to:
            self._trackers.forward(self.curves.take_settled(len(self._machine.ranks), over))

    def _command(self, now: float) -> None:
        pool, machine = self._pool, self._machine
        for command in machine.commands(now):
            if isinstance(command.what, m.Gauge):  # the supervisors answer that one
                for node in pool.by_node(command.ranks):
                    node.link.send(command.what)
                continue
            if not isinstance(command.what, m.Hold):  # which is repeated many times a second
                _log.debug("cell %d, ending by %s: %s to %s", machine.cell, machine.reason, command.what, command.ranks)
            if isinstance(command.what, m.Message):
                pool.tell(command.ranks, command.what)
            else:
                pool.signal(command.ranks, command.what)
            if command.what == "kill":
                self._killed_at = now
        overdue = self._killed_at and now - self._killed_at > _GIVE_UP_AFTER_KILL
        if overdue and (undead := machine.killed.keys() & machine.pending):
            pool.give_up_on(undead)  # the supervisor does not answer, or a driver will not let go of a rank
            machine.gone.update(set(machine.pending) - pool.alive)

    def _ask(self, rank: int, ask: m.Ask, attendant: Attendant | None) -> None:
        prompts, began = self._prompts, self._unanswered_since or time.monotonic()
        self._board.rows[rank].state = "breakpoint" if ask.kind == "debugger" else "input"
        if not self._unanswered_since:
            self._emit(events.Prompting())

        def prompt() -> None:
            prompts.introduce(rank, ask)
            with self._kept_current():
                answer = prompts.ask(rank, ask)
            prompts.answer(rank, ask, answer)

        answered = True
        if attendant:
            answered = attendant.is_there() and attendant.attend(prompt)
        else:
            try:
                prompt()
            except KeyboardInterrupt:
                self._machine.press(time.monotonic())
        if not answered:
            prompts.put_back(rank, ask)
            what = "at a breakpoint" if ask.kind == "debugger" else "for input"
            self._pool.nodes.say(f"rank {rank} waits {what}. `%ddp wait` opens its prompt.")
        self._unanswered_since = None if answered else time.monotonic()
        self._leave_out(time.monotonic() - began)

    def _leave_out(self, seconds: float) -> None:
        """The time at a prompt or a breakpoint is the user's."""
        if self._machine.deadline is not None:
            self._machine.deadline += seconds
        self._waits.restart()

    @contextlib.contextmanager
    def _kept_current(self) -> Iterator[None]:
        """While the input box holds this thread, another takes the ranks' statuses. All else waits."""
        nodes, answered, later = self._pool.nodes, threading.Event(), list[Event]()

        def take_statuses() -> None:
            while not answered.is_set():
                event = nodes.next(_WHILE_CALM)
                if event and isinstance(event.message, m.Statuses):
                    self._waits.restart()
                    self._take(event, time.monotonic())
                    self._emit(events.Tick(time.monotonic(), reported=False))
                elif event:
                    later.append(event)

        thread = threading.Thread(target=take_statuses, name="nbddp-prompt", daemon=True)
        thread.start()
        try:
            yield
        finally:
            answered.set()
            nodes.wake()
            thread.join()
            nodes.put_back(later)

    def _take(self, event: Event, now: float) -> None:
        machine, message = self._machine, event.message
        if getattr(message, "cell", machine.cell) != machine.cell:  # a late one, of an earlier run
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
            case m.Report():
                for rank in event.ranks:
                    machine.hear(rank, message, now)
                    self._end_row(rank, self._fate_of(rank), now)
            case m.Output():
                self._board.note_output(message.parts)
                self._emit(events.Printed(message.parts))
            case m.Statuses():
                self._take_statuses([status for status in message.statuses if status.cell == machine.cell], now)
            case m.Deferring():
                for rank in event.ranks:
                    self._deferral.hear(rank, message.seconds)
            case m.Gauged():
                machine.gauged(message)
            case m.Notice() if event.ranks:
                self._pool.nodes.say(message.text)
            case m.Evidence():
                self._compare(event.ranks[0], message)
            case m.Logged():
                log_settings.append(message.path, message.text)
            case m.Tracked():
                self._trackers.hear(event.ranks[0], message)
            case m.Display():
                self._emit(events.Displayed(event.ranks[0], message, now))
            case m.DebugProtocol() | m.WidgetMessage() | m.Profiled():
                self._emit(events.Relayed(event.ranks[0], message))
            case m.Need():
                self._supply(event.ranks[0], message.names)
            case _:
                for rank in event.ranks:
                    machine.hear(rank, message, now)
                    self._prompts.hear(rank, message, now)

    def _fate_of(self, rank: int) -> RowState:
        if any(culprit == rank for culprit, _ in self._machine.faults):
            return "failed"
        return "stopped" if rank in self._machine.unwound else "done"

    def _end_row(self, rank: int, state: RowState, now: float) -> None:
        _log.debug("cell %d: rank %d is %s", self._machine.cell, rank, state)
        if row := self._board.rows.get(rank):
            row.state, row.ended = state, now
        self._emit(events.RankEnded(rank))

    def _take_statuses(self, statuses: list[m.Status], now: float) -> None:
        board = self._board
        for status in statuses:
            self._machine.hear(status.rank, status, now)
            self.curves.add(status.rank, status.metrics)
            self._waits.note(status, now)
            row = board.rows[status.rank]
            if row.ended is None and status.state not in ("done", "failed"):
                row.state = status.state
                if status.state != "returning":  # the row keeps the last line of the user's code
                    row.status, row.line = status, place_of(status.stack)
        self.curves.update()
        self._forward_curves(over=False)
        board.curves, board.axes = self.curves.so_far, self.curves.axes
        board.remark = self._waits.remark(self._machine.statuses, now)
        if board.remark and not self._said_who_waits:
            self._said_who_waits = True
            self._pool.nodes.say(f"for {long_waits.LONG} s now, {board.remark}. The cell goes on.")

    def _compare(self, rank: int, evidence: m.Evidence) -> None:
        values = self.evidence.setdefault(evidence.key, {})
        values.setdefault(rank, evidence.value)
        text = evidence.if_same if len(set(values.values())) == 1 else evidence.if_different
        topic = evidence.topic or evidence.key
        if text and len(values) == len(self._machine.ranks) > 1 and topic not in self._topics:
            self._topics.add(topic)
            self._pool.nodes.say(text)

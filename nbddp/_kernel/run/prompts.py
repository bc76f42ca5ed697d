"""Shares the notebook's one input box among the ranks: for `input()`, and for pdb with `ranks EXPR` and `rank N`."""

from __future__ import annotations

import ast
import getpass
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.pool.wording import spans
from nbddp._kernel.run import events, places
from nbddp._kernel.run.state_machine import Machine
from nbddp._kernel.run.stops import POST_MORTEM, Stop, Stops
from nbddp._protocol import messages as m

#: For how long after a prompt first opens a command waits for ranks that may still be on their way there.
_TO_ARRIVE = 2.0


@dataclass
class _Command:
    """One that was typed at `rank`'s prompt, and that concerns the other ranks."""

    rank: int
    argument: str | int
    #: Once they have been asked for a value: those that have yet to answer, and the answers.
    awaited: set[int] | None = None
    values: dict[int, m.Ask] = field(default_factory=dict)


class Prompts:
    def __init__(
        self, pool: Pool, machine: Machine, can_ask: bool, emit: events.Listener, post_mortem_on: int | None = None
    ) -> None:
        self._pool, self._machine, self._can_ask, self._emit = pool, machine, can_ask, emit
        self._stops = Stops(pool, machine, post_mortem_on)
        self._questions: list[tuple[int, m.Ask]] = []
        #: The prompts of the ranks that are stopped, and that the user is not at.
        self._parked: dict[int, m.Ask] = {}
        self._opened: dict[Stop, float] = {}
        self._command: _Command | None = None
        #: The rank that the user is stepping through, and since when its latest step has run.
        self._stepping: tuple[int, float] | None = None
        #: How often each rank has asked with each prompt, and the answers that the prompt has had.
        self._asked: Counter[tuple[int, str]] = Counter()
        self._answers: dict[str, list[m.Answer]] = {}

    def hear(self, rank: int, message: m.Message, now: float) -> None:
        if isinstance(message, m.Ask) and message.kind in ("debugger", "text"):
            self._hear_debugger(rank, message, now)
        elif isinstance(message, m.Ask):
            self._questions.append((rank, message))
        elif isinstance(message, m.AtBreakpoint) and not self._can_ask:
            self._pool.nodes.say("breakpoint() was passed by, because this front end cannot take input.")
            self._pool.tell(self._machine.ranks, m.Passable(message.cell, "", None))
            self._pool.tell([rank], m.Answer(None))
        elif isinstance(message, m.AtBreakpoint):
            self._stops.arrive(rank, message, now)

    def _hear_debugger(self, rank: int, ask: m.Ask, now: float) -> None:
        stops, command = self._stops, self._command
        stop = stops.of.setdefault(rank, (f"rank {rank}", 0))
        is_holder = stops.holders.setdefault(stop, rank) == rank
        if command and command.awaited and rank in command.awaited:
            command.awaited.remove(rank)
            command.values[rank] = ask
        elif ask.kind == "text" and is_holder:  # it goes on, and so must those that it may need
            self._emit(events.DebuggerSaid([rank], places.with_cell_names(ask.text)))
            stops.left.add(stop)
            self._stepping = (rank, now) if ask.is_stepping else None
        elif ask.kind == "debugger" and is_holder:
            self._questions.append((rank, ask))
        elif ask.kind == "debugger":
            self._parked[rank] = ask

    def decide(self, now: float) -> None:
        self._stops.decide(now)
        if self._command:
            self._carry_out(self._command, now)
            return
        for rank in [rank for rank in self._parked if self._stops.of[rank] in self._stops.left]:
            del self._parked[rank]
            self._pool.tell([rank], m.Answer("continue"))

    def _carry_out(self, command: _Command, now: float) -> None:
        machine, stop = self._machine, self._stops.of[command.rank]
        here = [rank for rank in sorted(self._parked) if self._stops.of[rank] == stop]
        holder = command.rank
        if command.awaited is None and set(machine.running) - set(here) and now - self._opened[stop] < _TO_ARRIVE:
            return
        if isinstance(command.argument, int):
            holder = command.argument if command.argument in here else holder
            self._say([] if command.argument in here else [command.argument])
        elif command.awaited is None:
            command.awaited = set(here)
            self._pool.tell(here, m.Answer(f"nbddp_show {self._parked[holder].depth} {command.argument}"))
            return
        elif command.awaited.intersection(machine.running):
            return
        else:
            alike: dict[str, list[int]] = {}
            for rank, value in sorted(command.values.items()):
                alike.setdefault(value.digest, []).append(rank)
            for ranks in alike.values():
                self._emit(events.DebuggerSaid(ranks, command.values[ranks[0]].text))
            self._say([rank for rank in self._pool.ranks if rank not in here])
        self._stops.holders[stop], self._command, self._stepping = holder, None, (holder, now)
        self._questions.append((holder, self._parked.pop(holder)))

    def _say(self, absent: list[int]) -> None:
        """Where these ranks are."""
        where: dict[str, list[int]] = {}
        for rank in absent:
            status = self._machine.statuses.get(rank)
            if rank not in self._pool.ranks:
                text = f"the pool has only ranks {spans(self._pool.ranks)}"
            elif POST_MORTEM in self._stops.holders:
                text = "it has no failure of its own"
            elif rank not in self._machine.running or status is None:
                text = "it is not running the cell"
            else:
                doing = f"waiting in {status.wait.operation}" if status.wait else "running"
                text = f"{'stopped' if status.state == 'breakpoint' else doing} at {places.place_of(status.stack)}"
            where.setdefault(text, []).append(rank)
        for text, ranks in where.items():
            self._emit(events.DebuggerSaid(ranks, f"not stopped here: {text}"))

    def next_question(self) -> tuple[int, m.Ask] | None:
        """The next one that only the user can answer. Ranks that ask what another has asked get the same answer."""
        now = time.monotonic()
        if self._stepping and self._questions:  # it keeps the input box, unless it waits for another rank
            stepping, since = self._stepping
            self._questions.sort(key=lambda question: question[0] != stepping)
            if self._questions[0][0] != stepping and not self._stops.is_out(stepping, now - since):
                return None
        while self._questions and self._machine.reason is None and not self._command:
            rank, ask = self._questions.pop(0)
            if ask.kind == "debugger":
                self._opened.setdefault(self._stops.of[rank], now)
                return rank, ask
            turn, given = self._asked[rank, ask.prompt], self._answers.setdefault(ask.prompt, [])
            self._asked[rank, ask.prompt] += 1
            if turn >= len(given):
                return rank, ask
            self._pool.tell([rank], given[turn])
        return None

    def put_back(self, rank: int, ask: m.Ask) -> None:
        self._questions.insert(0, (rank, ask))
        self._asked[rank, ask.prompt] -= ask.kind != "debugger"

    def introduce(self, rank: int, ask: m.Ask) -> None:
        self._emit(events.DebuggerSaid([rank], places.with_cell_names(ask.text)))

    def ask(self, rank: int, ask: m.Ask) -> m.Answer:
        """Blocks on the input box. The stop button raises `KeyboardInterrupt` from here."""
        prompt = f"[rank {rank}] {ask.prompt}" if ask.kind == "debugger" else ask.prompt
        try:
            with self._pool.nodes.button.armed():
                return m.Answer(m.printable((getpass.getpass if ask.kind == "password" else input)(prompt)))
        except (EOFError, NotImplementedError):
            return m.Answer(None, "input() was called, but this front end cannot take input")

    def answer(self, rank: int, ask: m.Ask, answer: m.Answer) -> None:
        if ask.kind != "debugger":
            self._answers[ask.prompt].append(answer)
        elif (argument := _argument_in(answer.text or "")) is not None:
            self._parked[rank], self._command = msgspec.structs.replace(ask, text=""), _Command(rank, argument)
            self.decide(time.monotonic())
            return
        self._pool.tell([rank], answer)


def _argument_in(line: str) -> str | int | None:
    """Of `ranks EXPR` or `rank N`. Any other line with those words is Python."""
    if match := re.fullmatch(r"\s*rank\s+([0-9]+)\s*", line):
        return int(match[1])
    if match := re.fullmatch(r"\s*ranks\s+(?![-+] )(\S.*)", line):
        try:
            ast.parse(match[1], mode="eval")
        except SyntaxError:
            return None
        return match[1]
    return None

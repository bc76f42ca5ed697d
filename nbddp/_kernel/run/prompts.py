"""Decides which rank gets the notebook's one input box: for `input()`, and at breakpoints.

Rank 0 gets a prompt at each breakpoint that it reaches, and the others pass that breakpoint by. A rank that is alone
at one gets its own prompt once rank 0 has ended or is blocked, or after a few seconds.
"""

from __future__ import annotations

import getpass
from collections import Counter

from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.run import events
from nbddp._kernel.run.state_machine import Machine
from nbddp._protocol import messages as m

_PATIENCE = 5.0


class Prompts:
    def __init__(self, pool: Pool, machine: Machine, can_ask: bool, emit: events.Listener) -> None:
        self._pool, self._machine, self._can_ask, self._emit = pool, machine, can_ask, emit
        self._lead = min(machine.ranks)
        #: By a breakpoint's place, the rank that stops there; by rank, where and since when it waits to know.
        self._owners: dict[str, int] = {}
        self._waiting: dict[int, tuple[str, float]] = {}
        self._questions: list[tuple[int, m.Ask]] = []
        #: How often each rank has asked with each prompt, and the answers that the prompt has had.
        self._asked: Counter[tuple[int, str]] = Counter()
        self._answers: dict[str, list[m.Answer]] = {}

    def hear(self, rank: int, message: m.Message, now: float) -> None:
        if isinstance(message, m.Ask) and message.kind == "text":
            self._emit(events.DebuggerSaid(rank, message.text))
        elif isinstance(message, m.Ask):
            self._questions.append((rank, message))
        elif isinstance(message, m.AtBreakpoint) and not self._can_ask:
            self._pool.nodes.say("breakpoint() was passed by, because this front end cannot take input.")
            self._pool.tell(self._machine.ranks, m.Passable(message.cell, "", None))
            self._pool.tell([rank], m.Answer(None))
        elif isinstance(message, m.AtBreakpoint):
            self._waiting[rank] = (message.place, now)
            if message.chosen or rank == self._lead:
                self._owners[message.place] = rank

    def decide(self, now: float) -> None:
        machine = self._machine
        lead = machine.statuses.get(self._lead)
        lead_is_out = self._lead not in machine.running or (lead is not None and lead.state == "waiting")
        for rank, (place, since) in sorted(self._waiting.items()):
            if place not in self._owners and not lead_is_out and now - since < _PATIENCE:
                continue
            del self._waiting[rank]
            opens = self._owners.setdefault(place, rank) == rank
            if opens:
                self._pool.tell(set(machine.ranks) - {self._lead}, m.Passable(machine.cell, place, rank))
            self._pool.tell([rank], m.Answer("" if opens else None))

    def next_question(self) -> tuple[int, m.Ask] | None:
        """The next one that only the user can answer. Ranks that ask what another has asked get the same answer."""
        while self._questions and self._machine.reason is None:
            rank, ask = self._questions.pop(0)
            if ask.kind == "debugger":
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

    def ask(self, rank: int, ask: m.Ask) -> None:
        """Blocks on the input box. The stop button raises `KeyboardInterrupt` from here."""
        self._emit(events.DebuggerSaid(rank, ask.text))
        prompt = f"[rank {rank}] {ask.prompt}" if ask.kind == "debugger" else ask.prompt
        try:
            with self._pool.nodes.button.armed():
                answer = m.Answer(m.printable((getpass.getpass if ask.kind == "password" else input)(prompt)))
        except (EOFError, NotImplementedError):
            answer = m.Answer(None, "input() was called, but this front end cannot take input")
        if ask.kind != "debugger":
            self._answers[ask.prompt].append(answer)
        self._pool.tell([rank], answer)

"""A run: one piece of code on some of the ranks. A cell, `launch`, `%ddp debug` and `--compare` are all made of these.

    ready --start()--> running --drive()--> ended --collect()--> collected

`drive` may be called on any thread, and `stop` from any other. The notebook's variables change only in `collect`, so
whoever holds the run chooses the moment. A run that ends badly is collected like any other: its `Result` says why.
"""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from nbddp._errors import NbddpError
from nbddp._integrations.trackers.delivery import Courier
from nbddp._kernel.lifecycle import Lifecycle
from nbddp._kernel.run import events
from nbddp._kernel.run.deadlocks import Mismatch, mismatch_in
from nbddp._kernel.run.loop import Attendant, Loop, Steward
from nbddp._kernel.run.progress import Board, Row
from nbddp._kernel.run.state_machine import Machine
from nbddp._kernel.variables import Delivery, Inputs
from nbddp._protocol import messages as m
from nbddp._protocol.records import Key
from nbddp._training import metrics
from nbddp._training.guards import evidence, same_file

_log = logging.getLogger(__name__)
State = Literal["ready", "running", "ended", "collected"]


@dataclass
class Plan:
    #: What every rank is sent, but for its own inputs.
    order: m.Run
    inputs: Inputs
    ranks: list[int]
    shown: list[int]
    timeout: float | None = None
    no_return: bool = False
    #: Leave the notebook and the ranks as they were.
    discard: bool = False
    #: For a post-mortem: what the failed cell reached, which its rank must keep as it was at the failure.
    frozen: Set[Key] = frozenset()
    post_mortem_on: int | None = None
    #: Whether the front end can take input, and whether the notebook has `%autoreload` on.
    can_ask: bool = False
    autoreload: bool = False
    #: For a background run, once it has ended: the names that the notebook has bound meanwhile.
    rebound: Set[str] | None = None


@dataclass
class Result:
    machine: Machine
    mismatch: Mismatch | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)
    evidence: dict[str, dict[int, str]] = field(default_factory=dict)
    #: For a post-mortem, if a rank failed: all that the run read or changed.
    reached: Set[Key] = frozenset()
    #: With `discard` and `Run.measure`: the first rank's parameters at the end, by name.
    weights: dict[str, Any] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return self.machine.reason is not None or self.mismatch is not None


class Run:
    def __init__(self, number: int, plan: Plan, ranks: Lifecycle, board: Board) -> None:
        """The pool must be whole, and the plan's inputs published."""
        self.plan, self.board = plan, board
        self.state: State = "ready"
        self.listeners: list[events.Listener] = []
        self._ranks, self._pool = ranks, ranks.pool
        self._lead = min(plan.ranks)
        self._trip = ranks.variables.round_trip(plan.inputs, plan.ranks, plan.frozen)
        self._machine = Machine(number, plan.ranks, [rank for rank in self._pool.ranks if rank not in plan.ranks])
        self._result = Result(self._machine)
        log_to = () if plan.order.measure else self._pool.settings.log_to
        self._trackers = Courier(self._pool.nodes.say, log_to)
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self) -> None:
        """Send the ranks their inputs and the code. If this raises, none of them is running it."""
        plan, pool, machine = self.plan, self._pool, self._machine
        layout = pool.layout
        assert layout is not None and self.state == "ready"
        self.board.rows = {r: Row(r, pool.node_of(r).name, layout.device_of(r), "receiving") for r in plan.ranks}
        deliveries = self._trip.send(unbind=plan.order.mode != "debug")
        pool.nodes.button.check()
        machine.diagnosing, machine.one_machine = pool.settings.diagnose, layout.nodes == 1
        machine.deadline = time.monotonic() + plan.timeout if plan.timeout else None
        self._become("running")
        try:
            self._send(deliveries)
        except BaseException:
            self._end(abandon=True)
            raise

    def drive(
        self,
        take_presses: Callable[[], int] = lambda: 0,
        steward: Steward | None = None,
        attendant: Attendant | None = None,
    ) -> None:
        """Block until every rank has reported or is gone. `take_presses` counts new presses of a stop button."""
        assert self.state == "running"
        # The run does not keep the loop: a cycle would keep the cell's inputs in memory until the next collection.
        plan, parts = self.plan, (self._pool, self._machine, self.board, self._emit, self._supply)
        loop = Loop(*parts, plan.can_ask, self._trackers, plan.post_mortem_on)
        try:
            loop.run(lambda: take_presses() + self._take_stops(), steward, attendant)
            self._result.curves, self._result.evidence = loop.curves.final(), loop.evidence
        except BaseException:
            self._end(abandon=True)
            raise
        self._end(abandon=False)

    @property
    def machine(self) -> Machine:
        return self._machine

    @property
    def result(self) -> Result:
        """Until `collect`, it knows only how the run ended."""
        return self._result

    def start_again(self, rank: int) -> None:
        """On a new process that has taken a rank's place. Only for a run that has no variables to send."""
        self._send([Delivery([rank])], late=True)

    def stop(self) -> None:
        """As a press of the stop button: the first keeps the finished work, and a second ends the ranks at once."""
        self._stops.put(None)

    def collect(self) -> Result:
        """Make the results safe, and the notebook's."""
        assert self.state == "ended"
        self._become("collected")
        machine, result = self._machine, self._result
        calls = {rank: report.calls for rank, report in machine.reports.items()}
        result.mismatch = mismatch_in(calls, complete=machine.reason is None)
        # A DDP wrapper that was stopped between its forward and backward passes is rebuilt with the group.
        wrapper_stopped = machine.reason and any(report.wrappers for report in machine.reports.values())
        if result.mismatch or wrapper_stopped or not machine.groups_intact:
            self._pool.joined = False
        self._keep_curves(result)
        if clash := same_file.notice(result.evidence):
            self._pool.nodes.say(clash)
        try:
            self._take_results(result)
        except NbddpError as error:
            if machine.reason is None:
                raise
            self._pool.nodes.say(str(error))  # why the run ended matters more
        return result

    def _become(self, state: State) -> None:
        _log.debug("cell %d, on ranks %s, is %s", self._machine.cell, self.plan.ranks, state)
        self.state = state
        self._pool.busy = state == "running"

    def _end(self, abandon: bool) -> None:
        try:
            if abandon:  # a fault of nbddp's own must not leave ranks running unseen
                self._pool.kill_ranks()
        finally:
            self._become("ended")
            self._emit(events.Ended())

    def _emit(self, event: events.Event) -> None:
        for listener in self.listeners:
            listener(event)

    def _take_stops(self) -> int:
        return len([self._stops.get() for _ in range(self._stops.qsize())])

    def _send(self, deliveries: list[Delivery], late: bool = False) -> None:
        plan, pool, inputs, cell = self.plan, self._pool, self.plan.inputs, self._machine.cell
        local = {rank: pool.node_of(rank).local for delivery in deliveries for rank in delivery.ranks}
        imports = inputs.names.imports | inputs.code.imports
        libraries = self._ranks.variables.libraries.items()
        ambient = self._ranks.surroundings.outgoing(local, pool.settings.env, plan.autoreload, imports, libraries)
        for node, ranks in pool.by_node(local).items():
            node.link.send(m.Begin(cell, ranks, plan.shown, len(plan.shown), late))
        roots = sorted(inputs.roots | inputs.names.writes | set(plan.order.roots))
        if plan.discard:  # all that it may change must be reported, to be put back
            roots += sorted(inputs.code.reads | inputs.code.writes)
        for delivery in deliveries:
            alike: dict[tuple[tuple[str, bytes], ...], list[int]] = {}
            for rank in delivery.ranks:
                alike.setdefault(tuple(ambient[rank].items()), []).append(rank)
            for items, ranks in alike.items():
                order = msgspec.structs.replace(plan.order, cell=cell, roots=roots, changes=delivery.changes)
                order.ambient, order.lead = dict(items), self._lead
                pool.tell(ranks, order, delivery.segments)

    def _supply(self, rank: int, names: list[str]) -> None:
        delivery = self._trip.supply(rank, names)
        self._pool.tell([rank], m.Supply(delivery.changes), delivery.segments)

    def _keep_curves(self, result: Result) -> None:
        """For the board, and for `nbddp.history`. Names that begin with "@" are `--compare`'s."""
        self.board.curves = {name: values for name, values in result.curves.items() if not name.startswith("@")}
        if self.board.curves and not self.plan.discard:
            metrics.curves.clear()
            if not (result.mismatch and result.mismatch.spoilt):
                metrics.curves.update(self.board.curves)

    def _take_results(self, result: Result) -> None:
        plan, machine, trip = self.plan, self._machine, self._trip
        reports = {rank: report for rank, report in machine.reports.items() if report.received}
        for rank in set(plan.ranks) - reports.keys():
            self._ranks.surroundings.lose(rank)
        trip.receive(reports, garbage_on=result.mismatch.spoilt if result.mismatch else frozenset())
        if machine.faults:
            result.reached = trip.reached()
        variables, is_cell = self._ranks.variables, plan.order.mode == "cell" and not plan.discard
        changed = self._ranks.surroundings.changed_since_sent() if plan.rebound is not None else ()
        try:
            if is_cell:
                variables.set_aside = trip.give_way(plan.rebound) if plan.rebound is not None else {}
                self._ranks.undo_settings = self._ranks.surroundings.undoer(
                    reports[self._lead].ambient if self._lead in reports else {}
                )
            if plan.discard:
                result.weights = trip.discard("@weights") or {}
            else:
                advice = evidence.for_divergence(result.evidence) if "diverged" in plan.order.guards else ""
                trip.keep(result.failed, machine.gone, plan.no_return, advice, variables.undo if is_cell else None)
        finally:
            self._take_settings({rank: report.ambient for rank, report in reports.items()}, changed)
            if trip.left_shards:
                self._ranks.retire()
            elif abandoned := [rank for rank, report in machine.reports.items() if report.abandoned]:
                self._ranks.variables.bring_home()
                self._pool.end_ranks(abandoned)

    def _take_settings(self, ambient: dict[int, dict[str, bytes]], but: Collection[str]) -> None:
        nodes = self._pool.nodes.all
        self._ranks.surroundings.incoming(
            ambient, self._lead, bool(nodes) and nodes[0].local, not self.plan.discard, but
        )
        if any(name.startswith("env:") for name in ambient.get(self._lead, ())):
            self._pool.accept_environment()

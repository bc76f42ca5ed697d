"""One run on the ranks: send the inputs, run the loop, take the results, and say what happened."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from nbddp._errors import NbddpError
from nbddp._kernel.advice import failures
from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.run.deadlocks import Mismatch, mismatch_in
from nbddp._kernel.run.loop import Loop
from nbddp._kernel.run.progress import Board, Row
from nbddp._kernel.run.state_machine import Machine
from nbddp._kernel.variables import reports as results
from nbddp._kernel.variables import trust
from nbddp._kernel.variables.outbound import Delivery, Inputs
from nbddp._kernel.views.dashboard.schedule import Dashboard
from nbddp._kernel.views.output import OutputView
from nbddp._kernel.views.stopping import Stopping
from nbddp._objects.names import Names
from nbddp._objects.table import PROVIDED
from nbddp._protocol import messages as m
from nbddp._protocol.records import ABSENT, Key
from nbddp._training import metrics

if TYPE_CHECKING:
    from nbddp._kernel.session import Session


@dataclass
class Plan:
    #: What every rank is sent, but for its own inputs.
    order: m.Run
    names: Names
    ranks: list[int]
    shown: list[int]
    timeout: float | None = None
    no_return: bool = False
    #: Leave the notebook and the ranks as they were.
    discard: bool = False
    #: For a post-mortem: what the failed cell reached, which its rank must keep as it was at the failure.
    frozen: Collection[Key] = ()


@dataclass
class Outcome:
    machine: Machine
    output: OutputView
    curves: dict[str, list[float]]
    evidence: dict[str, dict[int, str]]
    #: With `Run.measure`: the first rank's parameters at the end, by name.
    weights: dict[str, Any] = field(default_factory=dict)


class Screen:
    """The board of a run and its dashboard, which also shows start-up and transfers."""

    def __init__(self, session: Session, quiet: bool) -> None:
        self._session = session
        self.board = Board()
        self._dashboard = None if quiet or session.shell is None else Dashboard(self.board, session.is_rich)

    def __enter__(self) -> Screen:
        self._session.nodes.while_waiting = self.redraw
        self._session.shared.store.progress = self._transfer
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._session.nodes.while_waiting = lambda: None
        self._session.shared.store.progress = lambda transfer: None
        board = self.board
        board.outcome = "done" if kind is None else "stopped" if issubclass(kind, KeyboardInterrupt) else "failed"
        board.ended, board.remark = time.monotonic(), ""
        if self._dashboard:
            self._dashboard.close()

    def _transfer(self, transfer: tuple[str, int, int] | None) -> None:
        self.board.transfer = transfer
        self.redraw()

    def redraw(self, force: bool = False) -> None:
        if self._dashboard:
            self._dashboard.refresh(force=force)

    def cleared(self) -> None:
        if self._dashboard:
            self._dashboard.cleared()


class Cell:
    def __init__(self, session: Session, plan: Plan, inputs: Inputs, screen: Screen) -> None:
        self._session, self._plan, self._inputs, self._screen = session, plan, inputs, screen
        self._pool, self._shared = session.pool, session.shared
        self._lead = min(plan.ranks)
        self._left_out = [rank for rank in self._pool.ranks if rank not in plan.ranks]
        self._sent: list[Delivery] = []
        #: The ranks that raised an exception of their own, and keep its frames.
        self.failed: set[int] = set()
        #: All that it read or changed.
        self.reached: set[Key] = set()
        self._mismatch: Mismatch | None = None

    def run(self) -> Outcome:
        """Raises if the cell did not end well, but only once its results are safe."""
        session, plan, pool, board = self._session, self._plan, self._pool, self._screen.board
        assert pool.layout is not None
        board.rows = {r: Row(r, pool.node_of(r).name, pool.layout.device_of(r), "receiving") for r in plan.ranks}
        self._sent = session.outbound.deliveries(self._inputs, plan.ranks, whole=plan.order.mode != "debug")
        pool.nodes.button.check()
        machine = Machine(next(session.cell_numbers), plan.ranks, self._left_out)
        machine.diagnosing, machine.one_machine = session.settings.diagnose, pool.layout.nodes == 1
        machine.deadline = time.monotonic() + plan.timeout if plan.timeout else None
        output = OutputView(session.shell if session.is_rich else None, board, plan.shown, self._screen.cleared)
        stopping = Stopping(session.is_rich, session.say)
        loop = Loop(pool, machine, board, output, stopping, session.can_ask)
        loop.supply, loop.redraw = self._supply, self._screen.redraw
        pool.busy = True
        try:
            self._start(machine.cell)
            loop.run()
        except BaseException:  # a fault of nbddp's own must not leave ranks running unseen
            pool.kill_ranks()
            raise
        finally:
            pool.busy = False
            output.close()
            stopping.close()
        calls = {rank: report.calls for rank, report in machine.reports.items()}
        self._mismatch = mismatch_in(calls, complete=machine.reason is None)
        pool.joined &= not self._mismatch and machine.groups_intact and not (machine.reason and self._uses_ddp(machine))
        self.failed = {rank for rank, _ in machine.faults}
        outcome = Outcome(machine, output, loop.curves.final(), loop.evidence)
        board.curves = {name: values for name, values in outcome.curves.items() if not name.startswith("@")}
        if board.curves and not plan.discard:
            metrics.curves.clear()
            metrics.curves.update({} if self._mismatch and self._mismatch.spoilt else board.curves)
        try:
            self._take_results(outcome)
        except NbddpError as error:
            if machine.reason is None:
                raise
            self._shared.say(str(error))
        self._raise_for(machine)
        return outcome

    def _start(self, cell: int) -> None:
        session, plan, pool = self._session, self._plan, self._pool
        local = {rank: pool.node_of(rank).local for rank in plan.ranks}
        imports = plan.names.imports | self._inputs.scan.code.imports
        ambient = session.surroundings.outgoing(local, session.settings.env, session.autoreloads, imports)
        for node, ranks in pool.by_node(plan.ranks).items():
            node.link.send(m.Begin(cell, ranks, plan.shown, len(plan.shown)))
        roots = sorted(self._inputs.roots | plan.names.writes | set(plan.order.roots))
        roots += sorted(self._inputs.scan.code.reads | self._inputs.scan.code.writes) if plan.discard else []
        for delivery in self._sent:
            groups: dict[tuple[tuple[str, bytes], ...], list[int]] = {}
            for rank in delivery.ranks:
                groups.setdefault(tuple(ambient[rank].items()), []).append(rank)
            for items, ranks in groups.items():
                order = msgspec.structs.replace(plan.order, cell=cell, roots=roots, changes=delivery.changes)
                order.ambient = dict(items)
                pool.tell(ranks, order, delivery.segments)

    def _supply(self, rank: int, names: list[str]) -> None:
        """More variables for a rank in the middle of the cell. Those that it was sent already are left alone."""
        outbound, ledger = self._session.outbound, self._shared.ledger
        delivery = Delivery([rank])
        had = {key for sent in self._sent if rank in sent.ranks for key in sent.keys}
        with contextlib.suppress(NbddpError):
            if not self._shared.store.holders:  # ranks in the middle of a cell cannot hand over what they hold
                inputs = outbound.find(Names(mentions=set(names) - self._plan.names.binds - set(PROVIDED)))
                outbound.publish(inputs)
                spared = ledger.stale[rank].intersection(self._plan.frozen)
                ledger.stale[rank] -= had | spared
                try:
                    delivery = outbound.deliveries(inputs, [rank], whole=False)[0]
                finally:
                    ledger.stale[rank] |= spared
        self._sent.append(delivery)
        self._pool.tell([rank], m.Supply(delivery.changes), delivery.segments)

    @staticmethod
    def _uses_ddp(machine: Machine) -> bool:
        """A wrapper that was stopped between its forward and backward passes must be rebuilt."""
        return any(report.wrappers for report in machine.reports.values())

    def _take_results(self, outcome: Outcome) -> None:
        session, plan, shared, inbound = self._session, self._plan, self._shared, self._session.inbound
        machine = outcome.machine
        reports = {rank: report for rank, report in machine.reports.items() if report.received}
        for delivery in self._sent:
            for rank in self._pool.alive.intersection(delivery.ranks, reports):
                shared.ledger.stale[rank].difference_update(delivery.keys)
        for rank in set(plan.ranks) - reports.keys():
            session.surroundings.lose(rank)
        reported = inbound.read(reports, self._lead)
        self.reached = self._inputs.scan.seen | reported.keys if self.failed else set()
        for rank in self._mismatch.spoilt & reports.keys() if self._mismatch else ():
            reported.spoilt[rank], reported.conditions[rank] = trust.on_gpu(reported.records[rank]), m.Condition.SPOILT
        failed = machine.reason is not None or self._mismatch is not None
        torn = plan.discard and reported.has_shards
        try:
            if plan.discard:
                outcome.weights = inbound.discard(reported, self._lead, "@weights") or {}
                return
            torn = session.aftermath.withhold(reported, self._lead, lost=len(reports) < len(plan.ranks))
            inbound.merge(reported, self._lead, self._left_out, plan.names.binds, failed)
            for rank in reports.keys() - self._pool.alive:
                shared.ledger.lose(rank)
            changed = reported.keys | reported.renewed
            if not failed:
                self._check_replicas(changed)
            elif reports:
                session.aftermath.explain(reported, {rank: own.steps for rank, own in reports.items()}, machine.gone)
            inbound.keep(changed, session.settings.max_return_bytes, plan.no_return)
        finally:
            local = self._pool.nodes.all[0].local if self._pool.nodes.all else False
            ambient = {rank: report.ambient for rank, report in reports.items()}
            session.surroundings.incoming(ambient, self._lead, local, keep=not plan.discard)
            if any(name.startswith("env:") for name in ambient.get(self._lead, ())):
                self._pool.accept_environment()
            # The ranks cannot undo `fully_shard`, so new ones take the notebook's whole tensors.
            if torn:
                session.retire()
            elif abandoned := [rank for rank, report in machine.reports.items() if report.abandoned]:
                shared.bring_home()
                self._pool.end_ranks(abandoned)

    def _check_replicas(self, changed: Collection[Key]) -> None:
        if "diverged" not in self._plan.order.guards or self._left_out:
            return
        names = {key for key in (*self._inputs.scan.seen, *changed) if isinstance(key, str) and not key.startswith("@")}
        apart = results.diverged(self._shared.ledger, changed, names)
        told, self._shared.diverged = self._shared.diverged, (self._shared.diverged - names).union(apart)
        for name in (name for name in apart if name not in told):
            self._shared.say(
                f"the replicas of `{name}` have diverged: its parameters differ by rank, and the notebook has rank "
                "0's. Train through nbddp.prepare(model) or DDP(model), not the bare model or its .module."
            )

    def _explain_missing_names(self, machine: Machine) -> None:
        for rank, fault in machine.faults:
            if isinstance(fault, m.Failure) and (match := re.match(r"name '(\w+)' is not defined", fault.text)):
                having = [
                    r for r in self._pool.ranks if not ABSENT.same(self._shared.ledger.record(match[1], r) or ABSENT)
                ]
                if having and rank not in having:
                    fault.hint = (
                        f"`{match[1]}` was bound only on {name_ranks(having)}. Bind it on every rank, or make it in a "
                        "`%%ddp --on 0` cell, whose values reach the other ranks."
                    )

    def _raise_for(self, machine: Machine) -> None:
        if machine.reason == "failure":
            self._explain_missing_names(machine)
            raise failures.of_failure(machine)
        if self._mismatch and machine.reason in (None, "deadlock"):
            raise failures.of_mismatch(self._mismatch)
        if machine.deadlock:
            raise failures.of_deadlock(machine.deadlock, machine)
        if machine.reason == "timeout":
            raise failures.of_timeout(machine, self._plan.timeout or 0)
        if machine.reason == "stop":
            raise failures.stopped(failures.where_they_were(machine))
        if machine.reason == "quit":
            raise failures.stopped([], "the debugger was quit, which ended the cell on every rank")

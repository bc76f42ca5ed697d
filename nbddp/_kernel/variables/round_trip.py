"""The variables of one run: out to its ranks, more of them on demand, and back. Runs in the kernel.

The order is `send`, any number of `supply`, `receive`, and then `keep` or `discard`. A rank counts as having what it
was sent only once its report says so.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Set
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.variables import inbound, rank_values
from nbddp._kernel.variables.history import copies, overlap, ruin
from nbddp._kernel.variables.history.undo import Undo
from nbddp._kernel.variables.notebook_side import NotebookSide, quoted
from nbddp._kernel.variables.outbound import Delivery, Inputs, Outbound
from nbddp._kernel.variables.recovery import Quarantine, Recovery
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.names import Names
from nbddp._objects.table import PROVIDED
from nbddp._protocol import messages as m
from nbddp._protocol.records import Key, Record
from nbddp._rules import trust
from nbddp._rules.ledger import EVERY

_log = logging.getLogger(__name__)


class RoundTrip:
    def __init__(
        self,
        side: NotebookSide,
        outbound: Outbound,
        quarantine: Quarantine,
        inputs: Inputs,
        ranks: list[int],
        frozen: Set[Key],
    ) -> None:
        """`frozen` is for a post-mortem: what the failed cell reached, which its rank must keep as it was then."""
        self._side, self._outbound, self._quarantine = side, outbound, quarantine
        self._inputs, self._ranks, self._frozen = inputs, ranks, frozen
        self._lead = min(ranks)
        self._sent: list[Delivery] = []
        self._reports: Mapping[int, m.Report] = {}
        self._reported = inbound.Reported()
        #: The ranks have a sharded model that the ledger does not. Only new ranks can undo `fully_shard`.
        self.left_shards = False

    def send(self, unbind: bool) -> list[Delivery]:
        """With `unbind`, the ranks drop the names that are out of date there and that the run does not reach."""
        self._sent = self._outbound.deliveries(self._inputs, self._ranks, unbind, frozenset())
        return list(self._sent)

    def supply(self, rank: int, names: Collection[str]) -> Delivery:
        """More variables for a rank in the middle of the run. Those that it was sent already are left alone."""
        delivery = Delivery([rank])
        if not self._side.store.holders:  # ranks in the middle of a cell cannot hand over what they hold
            try:
                inputs = self._outbound.find(Names(mentions=set(names) - self._inputs.names.binds - set(PROVIDED)))
                self._outbound.publish(inputs)
                self._note_delivered(rank)
                (delivery,) = self._outbound.deliveries(inputs, [rank], False, self._frozen)
            except NbddpError:  # the rank raises NameError, in the user's own code
                _log.debug("rank %d could not be sent more variables", rank, exc_info=True)
        self._sent.append(delivery)
        return delivery

    def _note_delivered(self, rank: int) -> None:
        for delivery in self._sent:
            if rank in delivery.ranks:
                self._side.ledger.delivered(delivery.keys, rank)

    @collector_paused()
    def receive(self, reports: Mapping[int, m.Report], garbage_on: Set[int]) -> None:
        """`garbage_on`: the ranks whose GPUs went on with the result of a mismatched collective."""
        for rank in self._side.pool.alive & reports.keys():
            self._note_delivered(rank)
        self._reports = reports
        self._reported = reported = inbound.read(self._side, reports, self._lead)
        for rank in garbage_on & reports.keys():
            reported.spoilt[rank], reported.conditions[rank] = trust.on_gpu(reported.records[rank]), m.Condition.SPOILT

    def reached(self) -> set[Key]:
        """All that the run read or changed. Ask before `keep`, which may hold some of that back."""
        return self._inputs.scan.seen | self._reported.keys

    def give_way(self, rebound: Set[str]) -> dict[str, dict[int, Any]]:
        """Leave out the run's changes to what the notebook has changed meanwhile. Returns copies, by name and rank."""
        side, reported, by_run = self._side, self._reported, self._reported.keys
        in_place = overlap.changed_in_place(side, by_run, side.observer.written)
        below = {name: side.ledger.reach([name], EVERY, names=False) | {name} for name in rebound}
        names = sorted({*in_place, *(name for name, keys in below.items() if not keys.isdisjoint(by_run))})

        def records_of(rank: int, key: Key) -> list[Record]:
            ranks = dict.fromkeys([rank, *reported.records])
            return [found for r in ranks if (found := reported.records[r].get(key) or side.ledger.record(key, r))]

        values: dict[str, dict[int, Any]] = {name: {} for name in names}
        for name, rank in itertools.product(names, reported.records):
            with contextlib.suppress(NbddpError):  # it went with a rank
                values[name][rank] = copies.from_records(side, name, functools.partial(records_of, rank))
        withheld = by_run & {*rebound}.union(
            *(keys - {name} for name, keys in in_place.items() if name not in rebound), in_place
        )
        inbound.withhold(side, reported, {rank: withheld & own.keys() for rank, own in reported.records.items()})
        if names := [name for name in names if name.isidentifier()]:
            side.say(
                f"the notebook has changed {quoted(names)} since the background run began, which changed that too. "
                f"The notebook's stays, and nbddp.peek({names[0]!r}) gives the run's until the next %%ddp cell."
            )
        return values

    @collector_paused()
    def keep(self, failed: bool, gone: Collection[int], no_return: bool, if_diverged: str, undo: Undo | None) -> None:
        """`if_diverged` is the advice for a model whose replicas differ. Without any, they are not compared."""
        side, reported, reports = self._side, self._reported, self._reports
        left_out = [rank for rank in side.ledger.ranks if rank not in self._ranks]
        recovery = Recovery(side, self._quarantine, reported)
        self.left_shards = recovery.withhold(self._lead, lost=len(reports) < len(self._ranks))
        weights = ruin.weights_before(side, self._inputs.scan.seen, reported.keys) if undo else {}
        if undo:  # after a failure, and on some ranks alone, a cell also changes what nobody has reported
            undo.note_before(reported.keys | (side.ledger.per_rank if failed or left_out else set()))
        inbound.merge(side, reported, self._lead, left_out, self._inputs.names.binds, failed)
        if undo:
            undo.note_after()
        for rank in reports.keys() - side.pool.alive:
            side.ledger.lose(rank)
        changed = reported.keys | reported.renewed
        if failed and reports:
            recovery.explain({rank: report.steps for rank, report in reports.items()}, gone)
        elif if_diverged and not failed and not left_out:
            names = {key for key in self._inputs.scan.seen | changed if isinstance(key, str) and key[0] != "@"}
            side.notices.point_out_divergence(changed, names, if_diverged)
        inbound.keep(side, changed, no_return)
        if undo and weights and (notice := ruin.notice(side, weights, undo)):
            side.say(notice)

    def discard(self, name: str) -> Any:
        """Keep none of the run, but return one value that the lead made from nothing but new objects, or None."""
        side, reported = self._side, self._reported
        self.left_shards = reported.has_shards
        records = reported.records.get(self._lead, {})
        try:
            if name not in records:
                return None
            keys = [name, *trust.below(side.ledger, records, records[name].refs)]
            return rank_values.decode(side, {key: records[key] for key in keys}, name)
        finally:
            inbound.withhold(side, reported, {rank: set(own) for rank, own in reported.records.items()})
            side.collect()

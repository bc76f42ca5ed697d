"""Deals a map's items to the ranks, and takes in what they return. Runs in the kernel, on the run's thread.

Invariants:
- An item is dealt once. It ends with a result, with a fault, or, if the map is ended early, with neither.
- A rank that dies costs its own item alone: the run does not hear of it, and a new process takes its place.
- A rank is replaced only after it has been dealt an item, so a map ends even if every process dies.
"""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.advice import map_failures
from nbddp._kernel.advice.map_failures import Fault
from nbddp._kernel.pool.nodes import Event, Node
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.run.progress import RowState
from nbddp._kernel.run.run import Run
from nbddp._kernel.variables import MapTrip
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._rules.seeds import item_seed
from nbddp._training.guards import same_file

#: How many failures are told of as they happen. The error at the end has them all.
_MOST_TOLD = 3


@dataclass
class _Arrival:
    """A result whose segments are on their way from its node."""

    place: int
    rank: int
    node: Node
    returned: m.Returned
    files: dict[int, File] = field(default_factory=dict)


class Dealer:
    def __init__(
        self,
        run: Run,
        pool: Pool,
        trip: MapTrip,
        names: Sequence[str],
        results: list[Any],
        seeds: Mapping[str, bytes],
        provided: dict[str, str],
    ) -> None:
        assert run.board.items is not None
        self._run, self._machine, self._pool, self._trip = run, run.machine, pool, trip
        self._names, self._results, self._seeds, self._provided = names, results, seeds, provided
        self._say = pool.nodes.say
        self.items = run.board.items
        self.faults: dict[int, Fault] = {}
        self._waiting = deque(range(len(names)))
        #: The ranks whose new process has yet to say that it is ready.
        self._starting: set[int] = set()
        #: By the number of each segment that they wait for.
        self._arrivals: dict[int, _Arrival] = {}
        self._evidence: dict[str, dict[int, str]] = {}
        self._machine.diagnosing = False  # no rank waits for another

    @property
    def curves(self) -> dict[str, list[float]]:
        """For `nbddp.history`."""
        by_name = self.items.curves.items()
        return {f"{name}[{place}]": list(of[place]) for name, of in by_name for place in sorted(of)}

    def begin(self) -> None:
        for rank in self._machine.ranks:
            self._welcome(rank)

    def take(self, event: Event) -> bool:
        """Returns whether the run is to be spared the event."""
        message, ending = event.message, self._machine.reason is not None
        if getattr(message, "cell", self._machine.cell) != self._machine.cell:
            return False
        match message:
            case m.Returned():
                self._returned(event.ranks[0], event.node, message)
            case m.Segment(number) if number in self._arrivals:
                arrival = self._arrivals.pop(number)
                arrival.files[number] = event.files[0]
                self._finish(arrival)
            case m.Stored(number, error) if error and number in self._arrivals:
                self._lose(self._arrivals[number], m.Failure("OSError", f"no room for its result: {error}"))
            case m.Need(_, names):
                delivery = self._trip.supply(names, event.ranks[0])
                self._pool.tell(event.ranks, m.Supply(delivery.changes), delivery.segments)
            case m.Evidence(_, key, value):  # the guards compare ranks, which here have nothing in common but files
                if (place := self.items.running.get(event.ranks[0])) is not None:
                    self._evidence.setdefault(key, {})[place] = value
            case m.Statuses(statuses):
                for status in statuses:
                    if status.cell == self._machine.cell:
                        self._note_metrics(status.rank, status.metrics)
                        status.metrics = {}
                return False
            case m.Ready():
                self._starting.difference_update(event.ranks)
                self._run.start_again(event.ranks[0])
                self._welcome(event.ranks[0])
            case m.Joined(failure) if failure:  # a new process could not claim its GPU
                self._say(f"rank {event.ranks[0]} could not be replaced: {failure.text[:300]} The others go on.")
                self._pool.signal(event.ranks, "kill")
            case m.Exited() if not ending:
                self._exited(message)
            case None:
                self._node_lost(event.node)
                return not ending
            case _:
                return False
        return True

    def wait_for_results(self) -> None:
        """After the run. As there, the first press of the stop button costs no finished work."""
        nodes, presses = self._pool.nodes, self._machine.presses
        done = lambda: not self._arrivals or presses + nodes.button.presses > 1  # noqa: E731
        for event in nodes.until(done, None, "Fetching results", stoppable=False):
            if event.message is None or isinstance(event.message, m.Segment | m.Stored):
                self.take(event)
        for arrival in list(self._arrivals.values()):
            self._drop(arrival)
        if clash := same_file.notice_of_calls(self._evidence):
            self._say(clash)

    def _welcome(self, rank: int) -> None:
        if self._waiting and rank in self._pool.alive:
            delivery = self._trip.common(rank)
            inputs = m.MapInputs(self._machine.cell, delivery.changes, self._provided)
            self._pool.tell([rank], inputs, delivery.segments)
        self._deal(rank)

    def _deal(self, rank: int) -> None:
        cell = self._machine.cell
        if not self._waiting or self._machine.reason or rank not in self._pool.alive:
            self._pool.tell([rank], m.NoMoreCalls(cell))
            return
        place = self.items.running[rank] = self._waiting.popleft()
        delivery = self._trip.item(self._names[place], rank)
        seeds = {stream: item_seed(seed, place) for stream, seed in self._seeds.items()}
        call = m.Call(cell, self._names[place], delivery.changes, seeds, self._trip.first_segment())
        self._pool.tell([rank], call, delivery.segments)
        self._run.board.rows[rank].bar = ""

    def _note_metrics(self, rank: int, metrics: Mapping[str, Sequence[float]]) -> None:
        if (place := self.items.running.get(rank)) is not None:
            for name, values in metrics.items():
                if name.startswith("@"):
                    continue
                self.items.curves.setdefault(name, {}).setdefault(place, array("d")).extend(values)

    def _returned(self, rank: int, node: Node, returned: m.Returned) -> None:
        self._note_metrics(rank, returned.metrics)
        arrival = _Arrival(self.items.running.pop(rank), rank, node, returned)
        if not returned.fatal:
            self._deal(rank)  # first, so that it need not wait while its result is unpickled
        if returned.failure:
            self._fail(arrival.place, Fault(rank, returned.failure))
            return
        for number in returned.segments:
            self._arrivals[number] = arrival
            node.link.send(m.GetSegment(number))
        self._finish(arrival)

    def _finish(self, arrival: _Arrival) -> None:
        if len(arrival.files) < len(arrival.returned.segments):
            return
        self._drop(arrival)
        try:
            self._results[arrival.place], missing = self._trip.result(arrival.returned.changes, arrival.files)
        except (NbddpError, MemoryError, OSError) as error:
            self._fail(arrival.place, Fault(arrival.rank, m.Failure(type(error).__name__, f"of its result: {error}")))
            return
        self.items.done.add(arrival.place)
        for part in missing[:1]:
            self._say(f"{part}, so the results have a placeholder for it. Return plain values, tensors and models.")

    def _drop(self, arrival: _Arrival) -> None:
        if segments := arrival.returned.segments:
            arrival.node.link.send(m.DropSegments(segments))
            for number in segments:
                self._arrivals.pop(number, None)

    def _lose(self, arrival: _Arrival, failure: m.Failure) -> None:
        self._drop(arrival)
        self._fail(arrival.place, Fault(arrival.rank, failure))

    def _fail(self, place: int, fault: Fault) -> None:
        self.faults[place] = fault
        self.items.failed.add(place)
        if len(self.faults) <= _MOST_TOLD and (self._waiting or self.items.running):
            self._say(f"{map_failures.in_brief([place], fault)} The other calls go on.")

    def _exited(self, exited: m.Exited) -> None:
        rank = exited.rank
        if (place := self.items.running.pop(rank, None)) is not None:
            status = self._machine.statuses.get(rank)
            self._fail(place, Fault(rank, exited, status.stack if status else ()))
        if rank in self._machine.reports:
            return
        if self._waiting and rank not in self._starting:
            self._starting.add(rank)
            self._machine.statuses.pop(rank, None)
            self._run.board.rows[rank].state = "starting"
            self._pool.spawn([rank])
        else:
            self._retire(rank, "failed")

    def _node_lost(self, node: Node) -> None:
        lost = m.Failure("NodeLost", f"the supervisor on {node.name} ended or was cut off")
        for arrival in {id(a): a for a in self._arrivals.values() if a.node is node}.values():
            self._lose(arrival, lost)
        for rank in set(self._machine.pending) - self._pool.alive if self._machine.reason is None else ():
            if (place := self.items.running.pop(rank, None)) is not None:
                self._fail(place, Fault(rank, lost))
            self._retire(rank, "failed")

    def _retire(self, rank: int, state: RowState) -> None:
        self._machine.gone.add(rank)
        row = self._run.board.rows[rank]
        row.state, row.ended = state, time.monotonic()

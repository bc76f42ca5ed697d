"""Which ranks are alive, how to reach them, and how to end them. Runs in the kernel.

A rank is alive from the order to spawn it until its exit, or the loss of its node, has been heard. Each rank that
ceases to be is passed to `on_rank_lost` once, whoever was waiting at the time and for whatever.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence

from nbddp._kernel.pool.clusters import missing_on_node
from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.pool.nodes import Event, Node, Nodes, Overdue
from nbddp._kernel.pool.wording import how_it_ended, name_ranks
from nbddp._protocol import messages as m

_log = logging.getLogger(__name__)

#: Seconds for ranks that are ended on purpose, to flush their files and run `atexit`; and for those that are killed.
_TO_LEAVE, _TO_DIE = 5, 4
_PF_EXITING, _SIGKILL_PENDING = 0x4, 0x100


class Roster:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.layout: Layout | None = None
        self.alive: set[int] = set()
        self.pids: dict[int, int] = {}
        self.on_rank_lost: list[Callable[[int], None]] = []
        #: Every rank is in one working group.
        self.joined = False
        #: A cell is running, and will report any death itself.
        self.busy = False
        #: The first death that nbddp did not cause, since ranks were last started.
        self.first_exit: m.Exited | None = None
        self._ended_on_purpose: set[int] = set()
        nodes.listeners.append(self._keep_track)

    @property
    def ranks(self) -> range:
        return range(self.layout.size if self.layout else 0)

    def node_of(self, rank: int) -> Node:
        assert self.layout is not None
        return self.nodes.all[self.layout.node_of(rank)]

    def by_node(self, ranks: Iterable[int]) -> dict[Node, list[int]]:
        """Those that are alive."""
        found: dict[Node, list[int]] = {}
        for rank in sorted(self.alive.intersection(ranks)):
            found.setdefault(self.node_of(rank), []).append(rank)
        return found

    def tell(self, ranks: Iterable[int], message: m.Message, segments: Sequence[int] = ()) -> None:
        body = m.encode(message)
        for node, there in self.by_node(ranks).items():
            _log.debug("%s to ranks %s, %d bytes", type(message).__name__, there, len(body))
            node.link.send(m.ToRanks(there, body, list(segments)))

    def signal(self, ranks: Iterable[int], how: str) -> None:
        for node, there in self.by_node(ranks).items():
            if how == "kill":
                self._ended_on_purpose.update(there)
            node.link.send(m.Signal(there, how))  # type: ignore[arg-type]

    def notice_deaths(self) -> None:
        """A rank that has just been killed takes a moment to end, and must not fail the cell that begins meanwhile."""
        dying = {rank for rank in self.alive if self.node_of(rank).local and _is_dying(self.pids.get(rank))}
        with contextlib.suppress(Overdue):
            self.nodes.wait(lambda: dying.isdisjoint(self.alive), _TO_DIE, "Waiting for a rank to end")

    def end_ranks(self, ranks: Iterable[int] | None = None) -> None:
        """On purpose, and so as Python would end. A press of the stop button cuts that short."""
        chosen = self.alive.intersection(self.ranks if ranks is None else ranks)
        self._ended_on_purpose |= chosen
        self.tell(chosen, m.Leave())
        done = lambda: chosen.isdisjoint(self.alive) or self.nodes.button.presses  # noqa: E731
        try:
            self.nodes.wait(done, _TO_LEAVE, "Ending the ranks", stoppable=False)
        except Overdue:
            late = name_ranks(chosen & self.alive)
            self.nodes.say(f"{late} had not finished its threads and `atexit` after {_TO_LEAVE} s, and was killed.")
        self.kill_ranks(chosen)

    def kill_ranks(self, ranks: Iterable[int] | None = None) -> None:
        chosen = self.alive.intersection(self.alive if ranks is None else ranks)
        self.signal(chosen, "kill")
        try:
            self.nodes.wait(lambda: chosen.isdisjoint(self.alive), _TO_DIE, "Ending the ranks", stoppable=False)
        except Overdue:  # stuck in a driver, or not yet forked: leave them to their supervisor's end
            self.give_up_on(chosen)

    def give_up_on(self, ranks: Iterable[int]) -> None:
        """For ranks that even a kill does not end. Only their own nodes are let go."""
        self.nodes.drop(self.by_node(ranks))

    def _keep_track(self, event: Event) -> None:
        match event.message:
            case m.Ready(pid):
                self.pids[event.ranks[0]] = pid
            case m.Report(broken=True):
                self.joined = False
            case m.Failed(failure=failure) if not event.node.local:
                if explanation := missing_on_node.explain(failure, event.node.name):
                    self.nodes.say(explanation)
            case m.Exited() as exited:
                if exited.rank not in self._ended_on_purpose:
                    self.first_exit = self.first_exit or exited
                    if self.joined and not self.busy:
                        self.nodes.say(f"rank {exited.rank} {how_it_ended(exited)} between cells, and is replaced.")
                self._lose([exited.rank])
            case None if self.layout:
                ranks = [rank for rank in self.alive if self.layout.node_of(rank) == event.node.index]
                if event.node in self.nodes.all:  # else the pool is being closed
                    self._announce_loss(event.node, ranks)
                self._lose(ranks)

    def _announce_loss(self, node: Node, ranks: list[int]) -> None:
        if not node.local:
            self.nodes.say(
                f"node {node.name} was lost{f' with {name_ranks(ranks)}' if ranks else ''}: its supervisor ended or "
                "was cut off. `%ddp restart` carries on when it is back."
            )
        elif not self.busy:
            self.nodes.say(f"the supervisor on {node.name} was lost with its ranks; they are replaced.")

    def _lose(self, ranks: list[int]) -> None:
        self.joined = False
        self.alive.difference_update(ranks)
        self._ended_on_purpose.difference_update(ranks)
        for rank in ranks:
            for tell in self.on_rank_lost:
                tell(rank)


def _is_dying(pid: int | None) -> bool:
    if pid is None or sys.platform != "linux":
        return False
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(2000).rpartition(b")")[2].split()
    except OSError:  # it is gone, unless there is no /proc at all
        return os.path.exists("/proc/self/stat")
    state, flags, pending = fields[0], int(fields[6]), int(fields[28])
    return state == b"Z" or bool(flags & _PF_EXITING or pending & _SIGKILL_PENDING)

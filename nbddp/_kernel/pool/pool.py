"""The ranks and their process group: starting them, and making them whole again after anything went wrong.

It knows nothing of variables. Whoever does is told of each rank that is lost.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence

import cloudpickle

from nbddp._errors import NbddpError
from nbddp._kernel.pool.clusters import missing_on_node
from nbddp._kernel.pool.launchers import LocalLauncher
from nbddp._kernel.pool.layout import Layout, check_fits, plugin_for
from nbddp._kernel.pool.nodes import Event, Node, Nodes, Overdue
from nbddp._kernel.pool.wording import how_it_ended, name_ranks
from nbddp._kernel.settings import Settings
from nbddp._process_state import environment
from nbddp._protocol import messages as m

#: NCCL between some pairs of GPUs hangs in its first collective unless peer-to-peer is off.
_FIRST_NCCL_TRY = 45
_REJOIN = 20
#: What NCCL says where peer-to-peer fails outright.
_OF_PEER_TO_PEER = re.compile(r"(?i)peer access|peer-to-peer|\bP2P\b|cudaIpc|a test all-reduce")
#: For ranks that are ended on purpose, to flush their files and run `atexit`.
_TO_LEAVE = 5
_GPU_IS_FULL = "A GPU has no room for a rank. nvidia-smi lists what holds its memory; --devices chooses others."


class StartError(NbddpError):
    pass


class _NeverJoined(StartError):
    pass


class Pool:
    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        self.nodes, self.settings = nodes, settings
        self.layout: Layout | None = None
        self.alive: set[int] = set()
        self.pids: dict[int, int] = {}
        self.on_rank_lost: list[Callable[[int], None]] = []
        #: Every rank is in one working group.
        self.joined = False
        #: A cell is running, and will report any death itself.
        self.busy = False
        self._subgroups: dict[int, list[m.Group]] = {}
        self._killed: set[int] = set()
        self._last_exit: m.Exited | None = None
        self._run_id = uuid.uuid4().hex
        #: Equal on all ranks, so that they walk a set of strings in the same order.
        self._own_variables = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))}
        #: The sets of GPUs that have worked only with peer-to-peer off.
        self._without_p2p: set[frozenset[str]] = set()
        self._started_with: tuple[dict[str, str], bool] | None = None
        self._preloaded: set[str] = set()
        nodes.listeners.append(self._keep_track)

    @property
    def ranks(self) -> range:
        return range(self.layout.size if self.layout else 0)

    def node_of(self, rank: int) -> Node:
        assert self.layout is not None
        return self.nodes.all[self.layout.node_of(rank)]

    def by_node(self, ranks: Iterable[int]) -> dict[Node, list[int]]:
        found: dict[Node, list[int]] = {}
        for rank in sorted(self.alive.intersection(ranks)):
            found.setdefault(self.node_of(rank), []).append(rank)
        return found

    def tell(self, ranks: Iterable[int], message: m.Message, segments: Sequence[int] = ()) -> None:
        body = m.encode(message)
        for node, there in self.by_node(ranks).items():
            node.link.send(m.ToRanks(there, body, list(segments)))

    def signal(self, ranks: Iterable[int], how: str) -> None:
        for node, there in self.by_node(ranks).items():
            self._killed.update(there if how == "kill" else ())
            node.link.send(m.Signal(there, how))  # type: ignore[arg-type]

    def notice_deaths(self) -> None:
        """A rank that has just been killed takes a moment to end, and must not fail the cell that begins meanwhile."""
        if dying := {r for r in self.alive if self.node_of(r).local and _is_dying(self.pids.get(r))}:
            with contextlib.suppress(Overdue):
                self.nodes.wait(lambda: dying.isdisjoint(self.alive), 4, "Waiting for a rank to end")

    def _wanted(self) -> tuple[dict[str, str], bool]:
        fork = self.settings.start_method == "fork" or (
            self.settings.start_method == "auto" and sys.platform == "linux"
        )
        variables = environment.read_at_start()
        if not isinstance(self.nodes.launcher, LocalLauncher):  # the rest describe the kernel's machine alone
            variables = {n: v for n, v in variables.items() if environment.goes_to_other_machines(n, self.settings.env)}
        return variables, fork

    @property
    def outdated(self) -> list[str]:
        """The variables that torch reads only once, and that the notebook has changed since."""
        if self._started_with is None or self._started_with == (now := self._wanted()):
            return []
        return sorted({name for name, _ in now[0].items() ^ self._started_with[0].items()}) or ["start_method"]

    def accept_environment(self) -> None:
        """The ranks changed the variables themselves, so they are as the user wants them there."""
        self._started_with = self._started_with and (self._wanted()[0], self._started_with[1])

    def warm_up(self) -> None:
        """Have a fork server on its way for today's environment. It does not wait."""
        before = list(self.nodes.all)
        if not self.nodes.healthy:
            self.nodes.connect()
        if self._started_with != self._wanted():
            self._configure(self.nodes.all)
        elif new := [node for node in self.nodes.all if node not in before]:
            self._configure(new)

    def configuration(self, local: bool) -> m.Configure:
        variables = dict(os.environ) if local else environment.for_other_machines(self.settings.env)
        return m.Configure(self._own_variables | variables, self._wanted()[1], extend=not local)

    def _configure(self, nodes: Iterable[Node]) -> None:
        self._started_with, self._preloaded = self._wanted(), set()
        for node in nodes:
            node.inventory = None
            node.link.send(self.configuration(node.local))

    def preload(self) -> None:
        if self.settings.preload and (
            modules := [n for n in environment.worth_preloading() if n not in self._preloaded]
        ):
            self._preloaded.update(modules)
            for node in self.nodes.all:
                node.link.send(m.Preload(modules, dict(os.environ) if node.local else {}))

    def inventories(self) -> dict[str, m.Inventory]:
        self.warm_up()
        nodes = self.nodes
        done = lambda: not nodes.healthy or all(node.inventory for node in nodes.all)  # noqa: E731
        nodes.wait(done, self.settings.start_timeout, "Importing torch for the ranks")
        for node in nodes.all:
            if not node.alive or node.trouble:
                raise StartError(f"The pool could not start on {node.name}: {node.trouble or 'its supervisor ended.'}")
        return {node.name: node.inventory for node in nodes.all if node.inventory}

    def ensure(self, layout: Layout) -> None:
        """Afterwards every rank is alive and joined. If this raises, no rank is left half-started."""
        if layout != self.layout:
            self.stop_ranks()
        if self.joined and len(self.alive) == layout.size:
            return
        if not self.nodes.healthy:  # a node that is still away is no reason to end the others' ranks
            nodes = self.inventories()
            if len(nodes) > 1:  # another machine may have taken its place
                check_fits(layout, nodes)
        try:
            if self.alive:
                try:
                    self._start(layout, _REJOIN if layout.backend == "gloo" else self.settings.start_timeout)
                    return
                except (Overdue, StartError):
                    self.nodes.say("the ranks could not form a group again, so all of them were replaced.")
                    self.kill_ranks()
            self._start_afresh(layout)
        except KeyboardInterrupt:
            self.kill_ranks()
            raise
        except NbddpError:
            self.kill_ranks()
            self.stop_ranks()
            raise

    def _start_afresh(self, layout: Layout) -> None:
        gpus = _gpus_of(layout)
        may_retry = layout.backend == "nccl" and layout.size > 1
        may_retry = may_retry and "NCCL_P2P_DISABLE" not in os.environ and gpus not in self._without_p2p
        try:
            self._start(layout, min(self.settings.start_timeout, _FIRST_NCCL_TRY if may_retry else float("inf")))
        except (Overdue, StartError) as error:
            if not may_retry or not (isinstance(error, _NeverJoined) or _OF_PEER_TO_PEER.search(str(error))):
                full = "out of memory" in str(error)
                cure = _GPU_IS_FULL if full else "`%ddp doctor` may say why."
                raise StartError(f"{error}\n{cure}" if full else f"{error} {cure}") from None
            self.nodes.say(f"{error} Trying once more with NCCL_P2P_DISABLE=1, which some pairs of GPUs need.")
            self.kill_ranks()
            self._without_p2p.add(gpus)
            try:
                self._start_afresh(layout)
            except BaseException:
                self._without_p2p.discard(gpus)
                raise

    def _start(self, layout: Layout, patience: float) -> None:
        self.inventories()
        self.layout = layout
        if missing := set(self.ranks) - self.alive:
            self.preload()
            self.alive |= missing
            self._last_exit = None
            for node, ranks in self.by_node(missing).items():
                node.link.send(m.Spawn([self._spec(rank, node, layout) for rank in ranks]))
            self._gather(m.Ready, missing, self.settings.start_timeout, "Starting the ranks")
        try:
            self.join(layout.size, patience)
        except Overdue as error:
            raise _NeverJoined(str(error)) from None

    def _spec(self, rank: int, node: Node, layout: Layout) -> m.RankSpec:
        count = len(layout.devices)
        hosts = [other.inventory.hostname for other in self.nodes.all if other.inventory]
        threads = (
            max(node.inventory.cores // (count * hosts.count(node.inventory.hostname)), 1) if node.inventory else 1
        )
        place = (rank, rank % count, layout.size, count, node.index, layout.nodes)
        env = {"NCCL_P2P_DISABLE": "1"} if _gpus_of(layout) in self._without_p2p else {}
        if node.interface and layout.nodes > 1:  # with "=", NCCL does not take the name for a prefix
            env |= {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": f"={node.interface}"}
        return m.RankSpec(*place, layout.device_of(rank), threads, self._run_id, self._address_of(node), env)

    def _address_of(self, node: Node) -> str:
        """Ranks that are all on one node open no port to the network, wherever the node is."""
        return node.address if len(self.nodes.all) > 1 else "127.0.0.1"

    def join(self, size: int, patience: float = _REJOIN) -> None:
        """Form a new group of the first `size` ranks, through a new store."""
        assert self.layout is not None
        self.joined = False
        self.tell([0], m.Listen())
        listening = self._gather(m.Listening, [0], patience, "Opening the ranks' meeting point")[0]
        assert isinstance(listening, m.Listening)
        reported = [group for groups in self._subgroups.values() for group in groups]
        groups = sorted({g for g in reported if reported.count(g) == len(g.members) and size == self.layout.size})
        plugin = plugin_for(self.layout.backend)
        order = m.Join(self._address_of(self.nodes.all[0]), listening.port, self.layout.backend, size, groups)
        order.plugin = cloudpickle.dumps(plugin) if plugin else b""
        self.tell(range(size), order)
        self._gather(m.Joined, range(size), patience, f"Forming the {self.layout.backend} group")
        self.joined = size == self.layout.size

    def _gather(self, kind: type[m.Message], ranks: Collection[int], seconds: float, what: str) -> dict[int, m.Message]:
        answers: dict[int, m.Message] = {}
        done = lambda: len(answers) == len(ranks) or len(self.alive) < len(self.ranks)  # noqa: E731
        for event in self.nodes.until(done, seconds, what):
            if isinstance(event.message, m.Joined) and (failure := event.message.failure):
                text = re.sub(r"\s+", " ", failure.text)[:600]
                raise StartError(f"{what} failed on {name_ranks(event.ranks)}: {failure.type_name}: {text}")
            if isinstance(event.message, kind):
                answers.update(dict.fromkeys(event.ranks, event.message))
        if len(answers) < len(ranks):
            exited = self._last_exit
            lost = ", ".join(node.name for node in self.nodes.all if not node.alive) or "a node"
            how = f"rank {exited.rank} {how_it_ended(exited)}.\n{exited.last_output}" if exited else f"{lost} was lost."
            raise StartError(f"{what} failed: {how}".strip())
        return answers

    def end_ranks(self, ranks: Iterable[int] | None = None) -> None:
        """On purpose, and so as Python would end. A press of the stop button cuts that short."""
        chosen = self.alive.intersection(self.ranks if ranks is None else ranks)
        self._killed |= chosen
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
            self.nodes.wait(lambda: chosen.isdisjoint(self.alive), 4, "Ending the ranks", stoppable=False)
        except Overdue:  # stuck in a driver, or not yet forked: leave them to their supervisor's end
            self.give_up_on(chosen)

    def give_up_on(self, ranks: Iterable[int]) -> None:
        """For ranks that even a kill does not end. Only their own nodes are let go."""
        self.nodes.drop(self.by_node(ranks))

    def stop_ranks(self) -> None:
        self.end_ranks()
        self.layout, self._subgroups = None, {}

    def _keep_track(self, event: Event) -> None:
        match event.message:
            case m.Ready(pid):
                self.pids[event.ranks[0]] = pid
            case m.Report() as report:
                self.joined &= not report.broken
                self._subgroups.update(dict.fromkeys(event.ranks, report.groups) if report.groups is not None else {})
            case m.Failed(failure=failure) if not event.node.local:
                if explanation := missing_on_node.explain(failure, event.node.name):
                    self.nodes.say(explanation)
            case m.Exited() as exited:
                if exited.rank not in self._killed:
                    self._last_exit = self._last_exit or exited
                    if self.joined and not self.busy:
                        self.nodes.say(f"rank {exited.rank} {how_it_ended(exited)} between cells, and is replaced.")
                self._lose([exited.rank])
            case None if self.layout:
                ranks = [rank for rank in self.alive if self.layout.node_of(rank) == event.node.index]
                if event.node in self.nodes.all and not event.node.local:
                    self.nodes.say(
                        f"node {event.node.name} was lost{f' with {name_ranks(ranks)}' if ranks else ''}: its "
                        "supervisor ended or was cut off. `%ddp restart` carries on when it is back."
                    )
                elif event.node in self.nodes.all and not self.busy:
                    self.nodes.say(f"the supervisor on {event.node.name} was lost with its ranks; they are replaced.")
                self._lose(ranks)

    def _lose(self, ranks: list[int]) -> None:
        self.joined = False
        self.alive.difference_update(ranks)
        self._killed.difference_update(ranks)
        for rank in ranks:
            for tell in self.on_rank_lost:
                tell(rank)


def _gpus_of(layout: Layout) -> frozenset[str]:
    return frozenset([*layout.devices, os.environ.get("CUDA_VISIBLE_DEVICES", "")])


def _is_dying(pid: int | None) -> bool:
    if pid is None or sys.platform != "linux":
        return False
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(2000).rpartition(b")")[2].split()
    except OSError:
        return os.path.exists("/proc/self/stat")
    exiting, killed = int(fields[6]) & 0x4, int(fields[28]) & 0x100  # PF_EXITING, and a pending SIGKILL
    return fields[0] == b"Z" or bool(exiting or killed)

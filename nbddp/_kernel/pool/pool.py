"""The ranks and their process group: starting them, and making them whole again after anything went wrong.

Runs in the kernel. After `ensure`, every rank is alive and in one group; if it raises, no rank is left half-started.
"""

from __future__ import annotations

import logging
import os
import re
import uuid
from collections.abc import Collection
from typing import TypeVar

import cloudpickle

from nbddp._compat.pytorch.backends import registration_of
from nbddp._errors import NbddpError
from nbddp._kernel.pool.fork_servers import ForkServers, StartError
from nbddp._kernel.pool.layout import Layout, check_fits
from nbddp._kernel.pool.nodes import Event, Node, Nodes, Overdue
from nbddp._kernel.pool.roster import Roster
from nbddp._kernel.pool.wording import how_it_ended, name_ranks
from nbddp._kernel.settings import Settings
from nbddp._protocol import messages as m

_log = logging.getLogger(__name__)

Answer = TypeVar("Answer", bound=m.Message)

#: NCCL between some pairs of GPUs hangs in its first collective unless peer-to-peer is off.
_FIRST_NCCL_TRY = 45
_REJOIN = 20
#: What NCCL says where peer-to-peer fails outright.
_OF_PEER_TO_PEER = re.compile(r"(?i)peer access|peer-to-peer|\bP2P\b|cudaIpc|a test all-reduce")
_GPU_IS_FULL = "A GPU has no room for a rank. nvidia-smi lists what holds its memory; --devices chooses others."


class _NeverJoined(StartError):
    pass


class Pool(Roster, ForkServers):
    """The two bases have nothing in common but `nodes`, and neither calls the other."""

    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        Roster.__init__(self, nodes)
        ForkServers.__init__(self, nodes, settings)
        #: The subgroups that each rank last said it was in.
        self._subgroups: dict[int, list[m.Group]] = {}
        self._run_id = uuid.uuid4().hex
        #: The sets of GPUs that have worked only with peer-to-peer off.
        self._without_p2p: set[frozenset[str]] = set()
        nodes.listeners.append(self._note_subgroups)
        settings.observe(lambda _: nodes.follow_debug_log(), "log_file")

    def ensure(self, layout: Layout) -> None:
        if layout != self.layout:
            self.stop_ranks()
        if self.joined and len(self.alive) == layout.size:
            return
        _log.debug("wanted: %s; alive: %s; joined: %s", layout, sorted(self.alive), self.joined)
        if not self.nodes.healthy:  # a node that is still away is no reason to end the others' ranks
            nodes = self.inventories()
            if len(nodes) > 1:  # another machine may have taken its place
                check_fits(layout, nodes)
        try:
            if not self.alive or not self._mend(layout):
                self._start_afresh(layout)
        except KeyboardInterrupt:
            self.kill_ranks()
            raise
        except NbddpError:
            self.kill_ranks()
            self.stop_ranks()
            raise

    def stop_ranks(self) -> None:
        self.end_ranks()
        self.layout, self._subgroups = None, {}

    def _mend(self, layout: Layout) -> bool:
        """Start only the ranks that are missing. If the group then does not form, kill them all and return False."""
        try:
            self._start(layout, _REJOIN if layout.backend == "gloo" else self.settings.start_timeout)
        except (Overdue, StartError) as error:
            _log.debug("the group could not be mended: %s", error)
            self.nodes.say("the ranks could not form a group again, so all of them were replaced.")
            self.kill_ranks()
            return False
        return True

    def _start_afresh(self, layout: Layout) -> None:
        gpus, patience = _gpus_of(layout), self.settings.start_timeout
        p2p_is_settled = "NCCL_P2P_DISABLE" in os.environ or gpus in self._without_p2p
        may_retry = layout.backend == "nccl" and layout.size > 1 and not p2p_is_settled
        try:
            self._start(layout, min(patience, _FIRST_NCCL_TRY) if may_retry else patience)
        except (Overdue, StartError) as error:
            _log.debug("the ranks did not start: %s", error)
            looks_like_p2p = isinstance(error, _NeverJoined) or _OF_PEER_TO_PEER.search(str(error))
            if not (may_retry and looks_like_p2p):
                cure = f"\n{_GPU_IS_FULL}" if "out of memory" in str(error) else " `%ddp doctor` may say why."
                raise StartError(f"{error}{cure}") from None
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
            self.first_exit = None
            self.spawn(missing)
            self._gather(m.Ready, missing, self.settings.start_timeout, "Starting the ranks")
        try:
            self.join(layout.size, patience)
        except Overdue as error:
            raise _NeverJoined(str(error)) from None

    def spawn(self, ranks: Collection[int]) -> None:
        """Each will say that it is `Ready`, and is in no group until then."""
        assert self.layout is not None
        self.alive.update(ranks)
        for node, there in self.by_node(ranks).items():
            node.link.send(m.Spawn([self._spec(rank, node, self.layout) for rank in there]))

    def _spec(self, rank: int, node: Node, layout: Layout) -> m.RankSpec:
        per_node, threads = len(layout.devices), 1
        if node.inventory:  # several nodes may be one machine, and share its cores
            hosts = [other.inventory.hostname for other in self.nodes.all if other.inventory]
            threads = max(node.inventory.cores // (per_node * hosts.count(node.inventory.hostname)), 1)
        place = (rank, rank % per_node, layout.size, per_node, node.index, layout.nodes)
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
        backend, is_everyone = self.layout.backend, size == self.layout.size
        self.joined = False
        self.tell([0], m.Listen())
        port = self._gather(m.Listening, [0], patience, "Opening the ranks' meeting point")[0].port
        reported = [group for groups in self._subgroups.values() for group in groups]
        known_to_all_members = {group for group in reported if reported.count(group) == len(group.members)}
        groups = sorted(known_to_all_members) if is_everyone else []
        order = m.Join(self._address_of(self.nodes.all[0]), port, backend, size, groups)
        if registration := registration_of(backend):
            order.plugin = cloudpickle.dumps(registration)
        self.tell(range(size), order)
        self._gather(m.Joined, range(size), patience, f"Forming the {backend} group")
        self.joined = is_everyone
        _log.debug("%d ranks have joined over %s, with %d subgroups", size, backend, len(groups))

    def _gather(self, kind: type[Answer], ranks: Collection[int], seconds: float, what: str) -> dict[int, Answer]:
        """An answer from each of these ranks. The death of any rank is a failure."""
        answers: dict[int, Answer] = {}
        done = lambda: len(answers) == len(ranks) or len(self.alive) < len(self.ranks)  # noqa: E731
        for event in self.nodes.until(done, seconds, what):
            if isinstance(event.message, m.Joined) and (failure := event.message.failure):
                text = re.sub(r"\s+", " ", failure.text)[:600]
                raise StartError(f"{what} failed on {name_ranks(event.ranks)}: {failure.type_name}: {text}")
            if isinstance(event.message, kind):
                answers.update(dict.fromkeys(event.ranks, event.message))
        if len(answers) == len(ranks):
            return answers
        if exited := self.first_exit:
            raise StartError(f"{what} failed: rank {exited.rank} {how_it_ended(exited)}.\n{exited.last_output}".strip())
        lost = ", ".join(node.name for node in self.nodes.all if not node.alive) or "a node"
        raise StartError(f"{what} failed: {lost} was lost.")

    def _note_subgroups(self, event: Event) -> None:
        if isinstance(event.message, m.Report) and event.message.groups is not None:
            self._subgroups.update(dict.fromkeys(event.ranks, event.message.groups))


def _gpus_of(layout: Layout) -> frozenset[str]:
    return frozenset([*layout.devices, os.environ.get("CUDA_VISIBLE_DEVICES", "")])

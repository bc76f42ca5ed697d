"""A rank's process groups: making them, breaking them to free a blocked rank, and making them again.

The pool owns the default group. A cell's own `init_process_group` and `destroy_process_group` leave it as it is.
Once groups are made again, the user's objects hold the new ones. Only the main thread makes groups; any may abort them.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import pickle
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from nbddp import _host
from nbddp._compat.pytorch import cuda, wrappers
from nbddp._compat.pytorch.distributed import c10d, cpp_log, flight_recorder
from nbddp._compat.pytorch.distributed.c10d import FOREVER
from nbddp._errors import NbddpError
from nbddp._integrations import sagemaker
from nbddp._objects.relink import relink
from nbddp._objects.table import Table
from nbddp._protocol import messages as m

_log = logging.getLogger(__name__)
#: torch's own, before `Groups` replaces them.
_init, _destroy = dist.init_process_group, dist.destroy_process_group


class Groups:
    def __init__(self, spec: m.RankSpec) -> None:
        self._spec = spec
        self._server: Any = None
        #: This rank's connection to the store that the ranks met at. An abort closes it.
        self.store: Any = None
        self._address = ("", 0)
        self._backend = ""
        self._world_size = spec.world_size
        #: The groups of the last generation by name, which the user's objects may still hold.
        self._former: dict[str, Any] = {}
        self._reported: list[m.Group] = []
        self.broken = False
        #: Its group is one of its own, whose subgroups and collectives are nothing to the kernel.
        self._is_apart = False
        self._silence = contextlib.ExitStack()
        #: The groups' counts when the cell began, and its NCCL calls if they were aborted.
        self._counts_before: dict[str, int] = {}
        self._aborted_calls: dict[str, m.Calls] = {}
        c10d.adapt_group_making(self._init_again)
        if spec.nodes == 1:
            loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, loopback)
        elif interface := _interface_of(spec.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def listen(self) -> int:
        """TCPStore would listen on every interface, so it is given a socket that is already bound."""
        listener = socket.create_server((self._spec.address, 0), backlog=1024)
        port: int = listener.getsockname()[1]
        self._server = TCPStore(
            self._spec.address, port, None, True, FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    @property
    def _rank(self) -> int:
        return 0 if self._world_size == 1 else self._spec.rank

    @contextlib.contextmanager
    def alone(self, backend: str) -> Iterator[None]:
        """Leave the pool's group for a group of one, until the next `join` brings back subgroups and wrappers."""
        self._is_apart = True
        try:
            self._init(m.Join(self._spec.address, self.listen(), backend, 1))
            yield
        finally:
            self._world_size = self._spec.world_size
            self.export()

    def _init(self, order: m.Join) -> None:
        if self._backend:
            self.abort()
            if dist.is_initialized():
                _destroy()
            self.store = None
        self._backend, self._world_size, self._address = order.backend, order.world_size, (order.address, order.port)
        self.broken = False
        flight_recorder.begin_generation()
        self.export()
        sagemaker.load(order.backend)
        if order.plugin and order.backend not in dist.Backend.backend_list:
            dist.Backend.register_backend(order.backend, *pickle.loads(order.plugin))
        self.store = store = TCPStore(order.address, order.port, None, False, FOREVER, wait_for_workers=False)
        options = cuda.group_options(order.backend)
        _init(order.backend, store=store, rank=self._rank, world_size=order.world_size, timeout=FOREVER, **options)
        self._test()
        self._silence.close()

    def join(self, order: m.Join, table: Table) -> None:
        self._is_apart = False
        self._init(order)
        _replay(order.groups, self._spec.rank)
        self._reported = self._subgroups()
        if order.world_size == self._spec.world_size:
            self._replace_former(table)
        for wrapper in wrappers.live_wrappers():
            try:
                wrappers.rewrap(wrapper)
            except RuntimeError:  # its subgroup is gone; using it will say so
                _log.debug("a DDP wrapper was left with its old group", exc_info=True)
        _log.debug("joined %d ranks over %s, with %d subgroups", order.world_size, order.backend, len(order.groups))

    def _test(self) -> None:
        """A first collective, so that a pool that cannot communicate fails now and not in the user's code."""
        ones = torch.ones(1, dtype=torch.float32, device=_host.current.device)
        dist.all_reduce(ones)
        if ones.item() != self._world_size:
            raise RuntimeError(f"a test all-reduce over {self._world_size} ranks gave {ones.item()}")

    def _replace_former(self, table: Table) -> None:
        swaps = [(self._former[name], group) for group, name in c10d.groups().items() if name in self._former]
        self._former = {}
        relink(swaps, table)

    def export(self) -> None:
        """Set torchrun's variables, which a cell may have overwritten."""
        spec, alone = self._spec, self._world_size == 1
        local_size = 1 if alone else spec.local_world_size
        os.environ.update(
            RANK=str(self._rank),
            ROLE_RANK=str(self._rank),
            LOCAL_RANK=str(0 if alone else spec.local_rank),
            GROUP_RANK=str(0 if alone else spec.node),
            ROLE_NAME="default",
            WORLD_SIZE=str(self._world_size),
            ROLE_WORLD_SIZE=str(self._world_size),
            LOCAL_WORLD_SIZE=str(local_size),
            GROUP_WORLD_SIZE=str(1 if alone else spec.nodes),
            MASTER_ADDR=self._address[0],
            MASTER_PORT=str(self._address[1]),
            TORCHELASTIC_RUN_ID=spec.run_id,
            TORCHELASTIC_RESTART_COUNT="0",
            TORCHELASTIC_MAX_RESTARTS="0",
            TORCHELASTIC_USE_AGENT_STORE="True",
        )

    @property
    def uses_nccl(self) -> bool:
        return any("nccl" in str(dist.get_backend(group)) for group in c10d.groups())

    def abort(self) -> None:
        """Free every blocked collective on this rank. Safe on a side thread, and to repeat."""
        if self.broken or not dist.is_initialized():
            return
        uses_nccl, self._aborted_calls = self.uses_nccl, self.calls()
        self.broken = True
        self._silence.enter_context(cpp_log.silenced())  # its threads print a C++ stack for each error that this causes
        groups = c10d.groups()
        _log.debug("aborting the groups %s", list(groups.values()))
        self._former = {name: group for group, name in groups.items()} | self._former
        for group in groups:
            if c10d.uses_gloo(group):
                c10d.close_gloo(group)
        _close_store_connections(self._address)
        if uses_nccl:
            cuda.abort_nccl()

    def begin_cell(self) -> None:
        self._counts_before, self._aborted_calls = self.counts(), {}

    def calls(self) -> dict[str, m.Calls]:
        """What this cell has asked of each NCCL group, as far back as the record goes."""
        if self.broken or self._is_apart or not cuda.on_gpu():
            return self._aborted_calls
        counts = self.counts()
        found: dict[str, m.Calls] = {
            name: m.Calls(c10d.members(group), counts[name], {})
            for group, name in c10d.groups().items()
            if dist.get_backend(group) == "nccl"
        }
        if counts == self._counts_before:
            return found  # reading the record takes milliseconds
        for operation in flight_recorder.gpu_operations():
            calls, number = found.get(operation.group), operation.sequence
            if not calls or operation.point_to_point or number <= self._counts_before.get(operation.group, 0):
                continue
            if number <= calls.count:
                calls.latest[number] = operation.call
            if operation.pending and calls.aborted_from is None:
                calls.aborted_from = number
        return found

    def counts(self) -> dict[str, int]:
        """How much each group has been used. Ranks that stopped in step with each other have the same counts."""
        found = {name: c10d.collectives_issued(group) for group, name in c10d.groups().items()}
        made = c10d.groups_made()
        found["unseen subgroups" if made is None else "groups made"] = made
        # Where there is no count, the ranks must not be taken to agree.
        return {name: -self._spec.rank if count is None else count for name, count in found.items()}

    def _subgroups(self) -> list[m.Group]:
        return sorted(
            m.Group(name, c10d.members(group), str(dist.get_backend(group)))
            for group, name in c10d.groups().items()
            if group is not dist.group.WORLD and c10d.members(group)
        )

    def changed_subgroups(self) -> list[m.Group] | None:
        groups = self._subgroups() if dist.is_initialized() and not self._is_apart else self._reported
        if groups == self._reported:
            return None
        self._reported = groups
        return groups

    def _init_again(self, given: Mapping[str, Any]) -> None:
        for name, actual in (("world_size", self._world_size), ("rank", self._rank)):
            if given.get(name) not in (None, -1, actual):
                raise NbddpError(
                    f"init_process_group was given {name}={given[name]}, but here it is {actual}. The pool's group is "
                    "already made: use `rank` and `world_size`, and choose the size with `%%ddp -n`."
                )
        wanted = str(given.get("backend") or self._backend).lower()
        if self._backend not in wanted:
            _host.current.notice(
                f"init_process_group asked for {wanted}, but the pool's group uses {self._backend}, and is used "
                "instead. Choose with `%%ddp --backend`."
            )


def _replay(groups: list[m.Group], rank: int) -> None:
    """Make subgroups again under their old names, which device meshes look them up by."""
    for group in groups:
        # The groups of one `split_group` may share a name, which torch refuses even to a rank that is no member.
        name = group.name if rank in group.members else f"not in {group.name}"
        c10d.new_group_named(name, group.members, group.backend)
    # Names to come must be new. The others are hashes, from torch 2.14 of a count that only the old ranks knew.
    numbers = [int(group.name) for group in groups if group.name.isdigit()]
    c10d.set_groups_made(1 + max(numbers, default=0) + 1000 * (len(groups) - len(numbers)))


def _close_store_connections(address: tuple[str, int]) -> None:
    """A rank that waits for others to make a group is blocked on the store, not in a collective."""
    process: Any = psutil.Process()
    for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
        if connection.raddr and connection.raddr.port == address[1] and connection.raddr.ip.endswith(address[0]):
            # Not through a Python socket: making one sets the descriptor's mode by `socket.setdefaulttimeout`.
            ctypes.CDLL(None).shutdown(connection.fd, int(socket.SHUT_RDWR))


def _interface_of(address: str) -> str | None:
    found = (name for name, addresses in psutil.net_if_addrs().items() if any(a.address == address for a in addresses))
    return next(found, None)

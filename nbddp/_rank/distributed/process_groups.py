"""A rank's process groups: making them, breaking them to free a blocked rank, and making them again.

The pool owns the default group. A cell's own `init_process_group` and `destroy_process_group` leave it as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import pickle
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore
from torch.distributed import distributed_c10d as c10d

from nbddp import _host
from nbddp._compat.patching import around
from nbddp._compat.pytorch import cpp_log, cuda, flight_recorder, wrappers
from nbddp._errors import NbddpError
from nbddp._integrations import sagemaker
from nbddp._objects.relink import relink
from nbddp._objects.table import Entry, Table
from nbddp._protocol import messages as m
from nbddp._rank.distributed import collective_hooks

#: A timeout breaks a group for good, and a rank may sit at a breakpoint for days. nbddp keeps its own deadlines.
_FOREVER = timedelta(days=365)
_UNUSED_TAG = 0x6E62
_init, _destroy = c10d.init_process_group, c10d.destroy_process_group


class Groups:
    def __init__(self, spec: m.RankSpec) -> None:
        self._spec = spec
        self._server: Any = None
        self._address = ("", 0)
        self._backend = ""
        self._world_size = spec.world_size
        #: The groups of the last generation by name, which the user's objects may still hold.
        self._former: dict[str, Any] = {}
        self._reported: list[m.Group] = []
        self.broken = False
        self._silence = contextlib.ExitStack()
        #: The groups' counts when the cell began, and its NCCL calls if they were aborted.
        self._counts_before: dict[str, int] = {}
        self._aborted_calls: dict[str, m.Calls] = {}
        modules: tuple[Any, ...] = (dist, c10d)
        for module in modules:
            module.init_process_group = functools.wraps(_init)(lambda *a, **k: self._init_again(*a, **k))
            module.destroy_process_group = _destroy_subgroup
        c10d._get_default_timeout = lambda backend: _FOREVER
        # The default group is bound to its GPU, so `new_group` would split it, and hang unless every rank took part
        # in that. Under torchrun, code need not: only a group's members may call it, or its backend may be gloo.
        c10d._get_split_source = lambda pg: None
        around(c10d, "_new_process_group_helper", _make_group)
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
            self._spec.address, port, None, True, _FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, order: m.Join, table: Table) -> None:
        if self._backend:
            self.abort()
            if dist.is_initialized():
                _destroy()
        self._backend, self._world_size, self._address = order.backend, order.world_size, (order.address, order.port)
        self.broken = False
        flight_recorder.begin_generation()
        self.export()
        sagemaker.load(order.backend)
        if order.plugin and order.backend not in dist.Backend.backend_list:
            dist.Backend.register_backend(order.backend, *pickle.loads(order.plugin))
        store = TCPStore(order.address, order.port, None, False, _FOREVER, wait_for_workers=False)
        options = cuda.group_options(order.backend)
        _init(
            order.backend, store=store, rank=self._spec.rank, world_size=order.world_size, timeout=_FOREVER, **options
        )
        self._test()
        self._silence.close()
        _replay(order.groups, self._spec.rank)
        self._reported = self._subgroups()
        if order.world_size == self._spec.world_size:
            self._replace_former(table)
        for wrapper in wrappers.live_wrappers():
            with contextlib.suppress(RuntimeError):  # its subgroup is gone; using it will say so
                wrappers.rewrap(wrapper)

    def _test(self) -> None:
        """A first collective, so that a pool that cannot communicate fails now and not in the user's code."""
        ones = torch.ones(1, dtype=torch.float32, device=_host.current.device)
        dist.all_reduce(ones)
        if ones.item() != self._world_size:
            raise RuntimeError(f"a test all-reduce over {self._world_size} ranks gave {ones.item()}")

    def _replace_former(self, table: Table) -> None:
        swaps = [(self._former[name], group) for group, name in c10d._world.pg_names.items() if name in self._former]
        self._former = {}
        for old, new in swaps:
            if key := table.keys.get(id(old)):
                table.put(key, Entry(new, table.entries[key].record))
        relink(swaps, table)

    def export(self) -> None:
        """Set torchrun's variables, which a cell may have overwritten."""
        spec, alone = self._spec, self._world_size == 1
        local_size = 1 if alone else spec.local_world_size
        os.environ.update(
            RANK=str(spec.rank),
            ROLE_RANK=str(spec.rank),
            LOCAL_RANK=str(spec.local_rank),
            GROUP_RANK=str(spec.node),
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
        return any("nccl" in str(dist.get_backend(group)) for group in list(c10d._world.pg_names))

    def abort(self) -> None:
        """Free every blocked collective on this rank. Safe on a side thread, and to repeat."""
        if self.broken or not dist.is_initialized():
            return
        uses_nccl, self._aborted_calls = self.uses_nccl, self.calls()
        self.broken = True
        self._silence.enter_context(cpp_log.silenced())  # its threads print a C++ stack for each error that this causes
        groups = dict(c10d._world.pg_names)
        self._former = {name: group for group, name in groups.items()} | self._former
        for group in groups:
            if "gloo" in str(dist.get_backend(group)) or _is_built_on_gloo(group):
                _close_gloo(group)
        _close_store_connections(self._address)
        if uses_nccl:
            cuda.abort_nccl()

    def begin_cell(self) -> None:
        self._counts_before, self._aborted_calls = self.counts(), {}

    def calls(self) -> dict[str, m.Calls]:
        """What this cell has asked of each NCCL group, as far back as the record goes."""
        if self.broken or not cuda.on_gpu():
            return self._aborted_calls
        counts = self.counts()
        found: dict[str, m.Calls] = {
            name: m.Calls(tuple(c10d._world.pg_group_ranks[group]), counts[name], {})
            for group, name in list(c10d._world.pg_names.items())
            if dist.get_backend(group) == "nccl"
        }
        for operation in flight_recorder.gpu_operations() if counts != self._counts_before else ():
            calls, number = found.get(operation.group), operation.sequence
            if calls and not operation.point_to_point and self._counts_before.get(operation.group, 0) < number:
                calls.latest.update({number: operation.call} if number <= calls.count else {})
                if operation.pending and calls.aborted_from is None:
                    calls.aborted_from = number
        return found

    def counts(self) -> dict[str, int]:
        """How much each group has been used. Ranks that stopped in step with each other have the same counts."""
        counts = {"groups made": c10d._world.group_count}
        groups: dict[Any, str] = dict(c10d._world.pg_names)
        for group, name in groups.items():
            try:
                counts[name] = group._get_sequence_number_for_group()
            except RuntimeError:  # this backend keeps none, so the ranks must not be taken to agree
                counts[name] = -self._spec.rank
        return counts

    def _subgroups(self) -> list[m.Group]:
        return sorted(
            m.Group(name, tuple(c10d._world.pg_group_ranks[group]), str(dist.get_backend(group)))
            for group, name in c10d._world.pg_names.items()
            if group is not dist.group.WORLD and group in c10d._world.pg_group_ranks
        )

    def changed_subgroups(self) -> list[m.Group] | None:
        if not dist.is_initialized() or (groups := self._subgroups()) == self._reported:
            return None
        self._reported = groups
        return groups

    def _init_again(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(_init).bind(*args, **kwargs).arguments
        for name, actual in (("world_size", self._world_size), ("rank", self._spec.rank)):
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


def _make_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    members = given["global_ranks_in_group"]
    if members and "nccl" in str(given["backend"]) and dist.get_rank() in members:
        collective_hooks.meet_members(given["store"], given["group_name"], members)
    return original(*args, **kwargs)


def _replay(groups: list[m.Group], rank: int) -> None:
    """Make subgroups again under their old names, which device meshes look them up by."""
    name_group = c10d._process_group_name
    try:
        for group in groups:
            # The groups of one `split_group` may share a name, which torch refuses even to a rank that is no member.
            name = group.name if rank in group.members else f"not in {group.name}"
            c10d._process_group_name = lambda *_, name=name, **__: name
            dist.new_group(list(group.members), backend=group.backend)
    finally:
        c10d._process_group_name = name_group
    # Names to come must be new. The others are hashes, from torch 2.14 of a count that only the old ranks knew.
    numbers = [int(group.name) for group in groups if group.name.isdigit()]
    c10d._world.group_count = 1 + max(numbers, default=0) + 1000 * (len(groups) - len(numbers))


@functools.wraps(_destroy)
def _destroy_subgroup(group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        _destroy(group)


def _is_built_on_gloo(group: Any) -> bool:
    try:
        return isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    except (RuntimeError, AttributeError):
        return False


def _close_gloo(group: Any) -> None:
    """gloo's `abort` frees nothing, but a receive that times out closes the group's connections."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                receive = flight_recorder.plain_recv(group, [torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                receive.wait(timedelta(milliseconds=1))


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

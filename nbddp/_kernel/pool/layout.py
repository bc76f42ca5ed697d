"""Turns `-n`, `--devices` and `--backend` into the shape of a pool, or refuses them. Pure; runs in the kernel."""

from __future__ import annotations

import importlib.util
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from nbddp._compat.pytorch.backends import registration_of
from nbddp._errors import NbddpError
from nbddp._options import PoolOptions, checked_nprocs
from nbddp._protocol.messages import Inventory

_CPU_RANKS = 2


@dataclass(frozen=True)
class Layout:
    #: The device of each of a node's ranks.
    devices: tuple[str, ...]
    backend: str
    nodes: int = 1
    #: The user chose the backend, so it carries over to another number of ranks.
    chosen_backend: bool = field(default=False, compare=False)

    @property
    def size(self) -> int:
        return len(self.devices) * self.nodes

    def device_of(self, rank: int) -> str:
        return self.devices[rank % len(self.devices)]

    def node_of(self, rank: int) -> int:
        return rank // len(self.devices)


def resolve(wanted: PoolOptions, running: Layout | None, nodes: Mapping[str, Inventory]) -> Layout:
    """`nodes` gives each node's inventory by its name."""
    fewest, inventory = min(nodes.items(), key=lambda item: item[1].gpus)
    where = f" on {fewest}" if len(nodes) > 1 or fewest != socket.gethostname() else ""
    if wanted.devices is not None:
        devices = _listed(wanted, inventory.gpus, where)
    elif running and wanted.nprocs in (None, len(running.devices)):
        devices = running.devices
    elif (running and running.devices[0] == "cpu") or not any(node.gpus for node in nodes.values()):
        devices = ("cpu",) * (wanted.nprocs or _CPU_RANKS)
    elif (wanted.nprocs or 1) > inventory.gpus:
        raise NbddpError(
            f"{wanted.nprocs or 1} ranks need as many GPUs, and {inventory.gpus} can be seen{where}. Lower -n, let "
            "ranks share a GPU with --devices 0,0, or use --devices cpu."
        )
    else:
        devices = tuple(f"cuda:{index}" for index in range(wanted.nprocs or inventory.gpus))
    own_gpus = devices[0] != "cpu" and len(set(devices)) == len(devices)
    if wanted.backend:
        backend, is_chosen = wanted.backend.lower(), True
        for name, node in nodes.items():
            _check_backend(backend, node, f" on {name}" if where else "")
    elif running and running.chosen_backend and wanted.devices is None:
        backend, is_chosen = running.backend, True
    elif running and running.devices == devices:
        backend, is_chosen = running.backend, False
    else:
        backend, is_chosen = "nccl" if own_gpus and "nccl" in inventory.backends else "gloo", False
    if backend == "nccl" and not own_gpus:
        raise NbddpError("NCCL needs a GPU of its own for each rank. Leave --backend out, and gloo is used.")
    return Layout(devices, backend, len(nodes), is_chosen)


def check_fits(layout: Layout, nodes: Mapping[str, Inventory]) -> None:
    needed = _gpus_for(layout.devices)
    for name, node in nodes.items():
        if node.gpus < needed:
            raise NbddpError(f"The pool uses {needed} GPUs on each node, and {name} has {node.gpus}. Lower -n.")


def gpus_named(wanted: PoolOptions) -> int | None:
    """How many GPUs a node must have for `--devices`, if that was given."""
    if wanted.devices is None:
        return None
    return _gpus_for(_listed(wanted, sys.maxsize, ""))


def _gpus_for(devices: tuple[str, ...]) -> int:
    return max(int(device.partition(":")[2] or -1) for device in devices) + 1


def _listed(wanted: PoolOptions, gpus: int, where: str) -> tuple[str, ...]:
    text = str(wanted.devices).strip("[]() ").rstrip(",").lower()
    if text == "cpu":
        return ("cpu",) * (wanted.nprocs or _CPU_RANKS)
    parts = [re.fullmatch(r"\s*'?(?:cuda:)?(\d+)'?\s*", part) for part in text.split(",")]
    indices = [int(part[1]) for part in parts if part]
    if len(indices) < len(parts):
        raise NbddpError(f"--devices takes GPU numbers, such as 0,1, or the word cpu; not {wanted.devices!r}.")
    if max(indices) >= gpus:
        seen = f"only {gpus}, numbered from 0," if gpus else "no GPU"
        raise NbddpError(
            f"--devices names GPU {max(indices)}, but {seen} can be seen{where}. --devices cpu needs none."
        )
    if wanted.nprocs not in (None, checked_nprocs(len(indices))):
        raise NbddpError(f"-n asks for {wanted.nprocs} ranks, but --devices lists {len(indices)}. Give one per rank.")
    return tuple(f"cuda:{index}" for index in indices)


def _check_backend(backend: str, node: Inventory, where: str) -> None:
    for name in (part.rpartition(":")[2] for part in backend.split(",")):
        installed = name == "smddp" and (where or importlib.util.find_spec("smdistributed"))
        if name not in node.backends and not installed and registration_of(name) is None:
            known = ", ".join(name for name in node.backends if name != "fake")
            raise NbddpError(f"This build of torch ({node.torch}){where} has no {name} backend. It has: {known}.")

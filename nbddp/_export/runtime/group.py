"""An exported script's process group, in each of its processes. No cell is long enough to time it out."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._export.runtime import launch_environment
from nbddp._integrations import registry as frameworks
from nbddp._integrations import sagemaker
from nbddp._training import world

T = TypeVar("T")

_PATIENCE = timedelta(days=365)


class Group:
    """The script's own messages go over gloo, apart from the cells' collectives and from any GPU."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.device = world.local_rank(), world.device()
        self._own = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._originals = dist.init_process_group, dist.destroy_process_group
        self._lend()

    def broadcast(self, value: T, source: int) -> T:
        box = [value if self.rank == source else None]
        dist.broadcast_object_list(box, source, self._own)
        return value if self.rank == source else box[0]  # type: ignore[return-value]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._own)
        return values

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values, group=self._own)
        return values

    def barrier(self) -> None:
        self.sum(torch.zeros(1, device="cpu"))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """A world of one, for the helpers and for any library that asks `torch.distributed`."""
        default, dist.group.WORLD = dist.group.WORLD, None
        try:
            with world.alone(), launch_environment.hidden():
                yield
        finally:
            dist.group.WORLD = default

    def close(self) -> None:
        dist.init_process_group, dist.destroy_process_group = self._originals
        dist.destroy_process_group()

    def _lend(self) -> None:
        """Code pasted from a script makes and destroys the default group, which the later cells still need."""
        init, destroy = self._originals

        @functools.wraps(init)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            if not dist.is_initialized():
                raise NbddpError("A plain cell is a world of one. Call init_process_group in a %%ddp cell, or never.")

        @functools.wraps(destroy)
        def destroy_process_group(group: Any = None) -> None:
            if group is not None and group is not dist.group.WORLD:
                destroy(group)

        dist.init_process_group, dist.destroy_process_group = init_process_group, destroy_process_group


def join(wanted: str | None) -> Group:
    backend = _choose(wanted)
    if os.environ["WORLD_SIZE"] == "1" and "MASTER_ADDR" not in os.environ:
        backend = backend or ("nccl" if world.device().type == "cuda" else "gloo")
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=_PATIENCE)
    else:
        world.ensure_group(backend)
    frameworks.start_script(world.device().type)
    return Group()


def _choose(wanted: str | None) -> str | None:
    if chosen := os.environ.get("NBDDP_BACKEND"):
        if not _available(chosen):
            raise NbddpError(f"NBDDP_BACKEND is {chosen!r}, but no such backend is installed. Change or unset it.")
        return chosen
    if wanted and _available(wanted):
        return wanted
    if wanted:
        _host.current.notice(f"The notebook's backend, {wanted}, is not installed here, so the default is used.")
    # smddp needs a launcher, and SageMaker's images have it installed even in jobs that run without one.
    launched = "TORCHELASTIC_RUN_ID" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ
    try:
        return "smddp" if (launched or os.environ["WORLD_SIZE"] != "1") and _available("smddp") else None
    except (ImportError, OSError, RuntimeError) as error:  # it supports only some instance types
        _host.current.notice(f"smddp is installed but does not load ({error}), so the default backend is used.")
        return None


def _available(name: str) -> bool:
    sagemaker.load(name)
    return all(dist.is_backend_available(part.rpartition(":")[2].strip()) for part in name.lower().split(","))

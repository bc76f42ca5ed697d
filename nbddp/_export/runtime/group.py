"""An exported script's process group, in each of its processes. No cell is long enough to time it out."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._compat.pytorch.distributed import default_group
from nbddp._errors import NbddpError
from nbddp._export.runtime import launch_environment
from nbddp._integrations import registry as frameworks
from nbddp._integrations import sagemaker
from nbddp._training import world

_log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE = timedelta(days=365)


class Group:
    """The script's own messages go over gloo, apart from the cells' collectives and from any GPU."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.device = world.local_rank(), world.device()
        self._own = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._patches = ExitStack()
        self._patches.enter_context(default_group.kept())

    def broadcast(self, value: T, source: int) -> T:
        box = [value if self.rank == source else None]
        dist.broadcast_object_list(box, source, self._own)
        return value if self.rank == source else box[0]  # type: ignore[return-value]

    def broadcast_blobs(self, blobs: Iterable[tuple[bytes, Iterable[Any]]], source: int) -> dict[bytes, Any]:
        """Each is a digest and its chunks. They go in one buffer: pickling would hold three copies on either side."""
        data, spans = bytearray(), {}
        for digest, chunks in blobs:
            start = len(data)
            for chunk in chunks:
                data += chunk
            spans[digest] = slice(start, len(data))
        size, spans = self.broadcast((len(data), spans), source)
        whole = memoryview(data if self.rank == source else bytearray(size))
        if size:
            dist.broadcast(torch.frombuffer(whole, dtype=torch.uint8), source, self._own)
        return {digest: whole[span] for digest, span in spans.items()}

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._own)
        return values

    def common(self, names: set[str]) -> set[str]:
        return set.intersection(*self.gather(names))

    def gather_on(self, value: T, destination: int) -> list[T]:
        """Every rank's value on `destination`, and none elsewhere."""
        values: list[Any] | None = [None] * self.size if self.rank == destination else None
        dist.gather_object(value, values, destination, self._own)
        return values or []

    def scatter(self, values: list[T], source: int) -> T:
        box: list[Any] = [None]
        dist.scatter_object_list(box, values if self.rank == source else None, source, self._own)
        return box[0]  # type: ignore[no-any-return]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values, group=self._own)
        return values

    def barrier(self) -> None:
        self.sum(torch.zeros(1, dtype=torch.int32, device="cpu"))  # a cell may have changed the default dtype

    @contextmanager
    def in_order(self, one_by_one: bool) -> Iterator[None]:
        """Rank 0 runs the block first, in case the nodes share their files; then each other node's first rank."""
        if one_by_one:
            place, places = self.rank, self.size
        else:
            place, places = (self.rank != 0) + (self.local_rank != 0), 3
        for _ in range(place):
            self.barrier()
        yield
        for _ in range(places - place):
            self.barrier()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """A world of one, for the helpers and for any library that asks `torch.distributed`."""
        with default_group.hidden(), world.alone(), launch_environment.hidden():
            yield

    def close(self) -> None:
        self._patches.close()
        dist.destroy_process_group()
        del self._own  # which joins its threads: one that still held a tensor as Python ends would abort the process


def join(wanted: str | None) -> Group:
    backend = _choose(wanted)
    if os.environ["WORLD_SIZE"] == "1" and "MASTER_ADDR" not in os.environ:
        backend = backend or ("nccl" if world.device().type == "cuda" else "gloo")
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=_PATIENCE)
    else:
        world.ensure_group(backend)
    frameworks.start_script(world.device().type)
    group = Group()
    _log.debug("joined %d ranks over %s, on %s", group.size, dist.get_backend(), group.device)
    return group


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

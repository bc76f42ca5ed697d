"""`shard`: each rank's contiguous part of the data. In rank order, the parts are the whole, each sample once.

A sharded loader is pickled into users' files: its one attribute keeps its name.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from nbddp import _host
from nbddp._compat.pytorch.norm_layers import model_in_update_bn
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.collectives.exchange import exchange
from nbddp._training.data import loader_pass, loader_seeds, sample_order
from nbddp._training.data.prepared_loader import LoaderView


def shard(source: Any) -> Any:
    """This rank's contiguous part of a DataLoader, dataset or sequence, for evaluation. It may be empty.

    Nothing is repeated or dropped, and `gather` puts the results back in dataset order: a loader's `shuffle` and
    `drop_last` are ignored. A loader's batches keep their size, and arrive on this rank's device.
    """
    batch_shares.forget_dealt()
    if isinstance(source, LoaderView):
        source = source.loader
    if isinstance(source, DataLoader):
        sample_order.require_unsplit(source)
        return ShardedLoader(source)
    unordered = isinstance(source, (Mapping, IterableDataset, str, bytes)) or getattr(source, "ndim", 1) == 0
    if unordered or not hasattr(source, "__getitem__") or (length := sample_order.length_of(source)) is None:
        cure = "Put it in a DataLoader." if isinstance(source, IterableDataset) else "Make a list of it first."
        raise TypeError(
            f"nbddp.shard takes a DataLoader, a map-style dataset or a sequence, not an object of type "
            f"{type(source).__name__}. {cure}"
        )
    rows = _mine(length)
    if isinstance(source, (list, tuple, range, torch.Tensor, np.ndarray)):
        return source[rows]
    if hasattr(source, "iloc"):
        return source.iloc[rows]
    if type(source).__module__.startswith("datasets."):
        return source.select(list(range(length)[rows]))
    return Subset(source, range(length)[rows])


class ShardedLoader(LoaderView):
    """This rank's part of a DataLoader. Like a prepared loader, it asks for the world at each pass."""

    def __repr__(self) -> str:
        return f"nbddp.shard({self.loader!r})"

    def __len__(self) -> int:
        outer = sample_order.outer_sampler(self.loader)
        if loader_pass.is_stream(self.loader):
            return _count(len(self._undropped()))
        if type(outer) is BatchSampler:
            return -(-_count(len(sample_order.unsplit(outer.sampler))) // outer.batch_size)
        return _count(len(sample_order.unsplit(outer)))

    def __iter__(self) -> Iterator[Any]:
        if world.world_size() > 1 and model_in_update_bn() is not None:
            _host.current.notice(
                "update_bn was given a shard, so each rank's statistics are those of its own samples. "
                "Give it nbddp.prepare(loader)."
            )
        with loader_seeds.shared():
            batches = self._streamed() if loader_pass.is_stream(self.loader) else self._indexed()
        return _run(batches)

    def _indexed(self) -> Iterator[Any]:
        outer, root = sample_order.outer_sampler(self.loader), sample_order.root_sampler(self.loader)
        # A loader draws its workers' seed before its sampler draws the order. Doing the same leaves the shared streams
        # where one process would have them, and with them the order of the next training epoch.
        generator = self.loader.generator or torch.default_generator
        before = generator.get_state()
        torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
        order = _order(root)
        mine = list(order[_mine(len(order))])
        sampler = BatchSampler(mine, outer.batch_size, drop_last=False) if type(outer) is BatchSampler else mine
        seeds = torch.Generator(generator.device)
        seeds.set_state(before)
        return iter(loader_pass.with_sampler(self.loader, sampler, generator=seeds, persistent_workers=False))

    def _streamed(self) -> Iterator[Any]:
        loader = self._undropped()
        if world.world_size() == 1:
            return iter(loader)
        promised = sample_order.length_of(loader)
        total = sum(1 for _ in loader_pass.Stream(loader)) if promised is None else promised
        return _stretch(loader_pass.Stream(loader).checked(pytrees.fingerprint), total, counted=promised is None)

    def _undropped(self) -> DataLoader[Any]:
        size = self.loader.batch_size
        batches = None if size is None else BatchSampler(self.loader.sampler, size, drop_last=False)
        return loader_pass.variant(self.loader, batch_sampler=batches, drop_last=False, persistent_workers=False)


def _order(sampler: Any) -> Any:
    """Everything that the sampler yields, in an order that all ranks agree on: the dataset's, if it only shuffles."""
    kind = type(sampler)
    if kind in (SequentialSampler, DistributedSampler):
        return range(len(sample_order.unsplit(sampler)))
    if kind in (range, list, tuple):
        return sampler
    # A sampler that only shuffles is run all the same, so that the shared streams advance as in one process.
    if kind is SubsetRandomSampler:
        deque(sampler, maxlen=0)
        return sorted(int(index) for index in sampler.indices)
    if kind is RandomSampler and not sampler.replacement and sampler.num_samples == len(sampler.data_source):
        deque(sampler, maxlen=0)
        return range(len(sampler))
    order = list(sampler)
    return exchange("nbddp.shard", order if world.rank() == 0 else [])[0]


def _stretch(batches: Iterator[Any], total: int, counted: bool) -> Iterator[Any]:
    """This rank's stretch of a stream of about `total` batches. The last rank reads on to the real end."""
    mine, last = _mine(total), world.rank() == world.world_size() - 1
    first = list(itertools.islice(batches, 1))  # even a rank with no batches takes part in the check of the first
    if counted and total and not first:
        raise ValueError(
            "nbddp.shard read the iterable dataset once to count it, and it cannot be read again. "
            "Give it a __len__, or make its __iter__ start afresh."
        )
    yield from itertools.islice(itertools.chain(first, batches), mine.start, None if last else mine.stop)


def _run(batches: Iterator[Any]) -> Iterator[Any]:
    loop, device = object(), world.device()
    try:
        for batch in batches:
            batch_shares.sharding(loop)
            yield batch if device.type == "cpu" else pytrees.to_device(batch, device)
    finally:
        batch_shares.left(loop, finished=False)


def _mine(length: int) -> slice:
    return sample_order.part(sample_order.split_sizes(length, world.world_size()), world.rank())


def _count(length: int) -> int:
    return sample_order.split_sizes(length, world.world_size())[world.rank()]

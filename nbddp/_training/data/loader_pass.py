"""One pass over a DataLoader on one rank, through a copy that keeps its class and its settings.

A map-style dataset is asked only for this rank's samples. An iterable one cannot skip, so every rank reads all of it,
from rank 0's random state, and keeps its part.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from nbddp import _host
from nbddp._compat.pytorch.dataloader import copy_loader
from nbddp._training import pytrees, world
from nbddp._training.collectives.exchange import exchange
from nbddp._training.data import loader_seeds, sample_order
from nbddp._training.guards import evidence

#: A rank's part of a batch, after the number of real samples that each rank has of it.
Part = tuple[tuple[int, ...], Any]


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def workers_per_rank(loader: DataLoader[Any]) -> int:
    # The order and make-up of an iterable dataset's batches depend on the number of workers, so that must stay.
    if is_stream(loader) or loader.num_workers == 0:
        return loader.num_workers
    return max(1, loader.num_workers // world.local_world_size())


def variant(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy of the loader for this rank."""
    # Ranks must take their batches in the same order, whichever worker finishes first.
    return copy_loader(loader, in_order=True, num_workers=workers_per_rank(loader), **settings)


def with_sampler(loader: DataLoader[Any], sampler: Any, **settings: Any) -> DataLoader[Any]:
    return variant(loader, **{"sampler" if loader.batch_sampler is None else "batch_sampler": sampler}, **settings)


class Reader:
    """This rank's parts of a loader's batches. It outlives an epoch only to keep persistent workers."""

    def __init__(self, loader: DataLoader[Any], per_rank: bool) -> None:
        self._original, self._per_rank = loader, per_rank
        self._rank, self._ranks = world.rank(), world.world_size()
        self._sampler = sample_order.RankBatches(loader, per_rank)
        # A subclass's own `__iter__` expects ordinary batches, so those are cut once it has handed them over.
        self._cut_early = loader.batch_size is not None and type(loader).__iter__ is DataLoader.__iter__
        if not is_stream(loader):
            seeder = _SeedWorker(self._rank, loader.worker_init_fn) if self._ranks > 1 else loader.worker_init_fn
            self.loader = with_sampler(loader, self._sampler, worker_init_fn=seeder)
        elif self._cut_early:
            assert loader.batch_size is not None
            size = loader.batch_size * (self._ranks if per_rank else 1)
            self.loader = with_sampler(
                loader,
                BatchSampler(loader.sampler, size, loader.drop_last),
                batch_size=size,
                collate_fn=_CollatePart(loader.collate_fn, self._rank, self._ranks),
            )
        else:
            self.loader = variant(loader)

    def __len__(self) -> int:
        length = len(self.loader)
        dealt = is_stream(self.loader) and self._per_rank and not self._cut_early
        return -(-length // self._ranks) if dealt else length

    def start(self, skip: int = 0, skipped: Callable[[], None] = lambda: None) -> tuple[Iterator[Part], str]:
        """Begin a pass now, as `iter(loader)` would. Also returns a digest of any random state that was borrowed.

        Only a stream loads the batches that it is to `skip`.
        """
        if not is_stream(self.loader):
            self._sampler.resume = (skip, skipped) if skip else None
            return self._indexed(iter(self.loader)), ""
        stream = Stream(self.loader)
        parts: Iterator[Part]
        if self._cut_early:
            parts = ((tuple(sizes), batch) for sizes, batch, _ in stream.checked(lambda item: item[2]))
        elif self._per_rank:
            parts = self._dealt(stream.checked(pytrees.fingerprint))
        else:
            parts = (self._cut(batch) for batch in stream.checked(pytrees.fingerprint))
        return _after(parts, skip, skipped) if skip else parts, stream.origin

    def _indexed(self, batches: Iterator[Any]) -> Iterator[Part]:
        for batch in batches:
            if not self._sampler.sizes:
                raise TypeError(
                    f"{sample_order.CALLER}: {type(self.loader).__name__} does not take its batches from its sampler, "
                    "so they cannot be split between ranks. Prepare a plain DataLoader over the same dataset."
                )
            sizes = self._sampler.sizes.popleft()
            if sizes is None:
                yield self._cut(batch)
            elif sizes[0] == sample_order.UNKNOWN:
                own = (pytrees.rows_in(batch) or 1) if sizes[self._rank] else 0
                yield tuple(exchange(sample_order.CALLER, own)), batch
            else:
                yield sizes, batch

    def _dealt(self, batches: Iterator[Any]) -> Iterator[Part]:
        while group := list(itertools.islice(batches, self._ranks)):
            sizes = tuple(pytrees.rows_in(batch) or 1 for batch in group) + (0,) * (self._ranks - len(group))
            yield sizes, group[self._rank if self._rank < len(group) else 0]

    def _cut(self, batch: Any) -> Part:
        total = pytrees.rows_in(batch)
        if self._ranks == 1:
            return (total or 1,), batch
        if total is None:
            raise ValueError(
                f"{sample_order.CALLER}: its ready-made batches cannot be split, because their tensors share no first "
                "dimension. Give the DataLoader a batch_size, or pass per_rank=True to hand each rank whole batches."
            )
        sizes = sample_order.split_sizes(total, self._ranks)
        return sizes, pytrees.take_rows(batch, total, sample_order.part_or_stand_in(sizes, self._rank))


def _after(parts: Iterator[Part], skip: int, skipped: Callable[[], None]) -> Iterator[Part]:
    deque(itertools.islice(parts, skip), 0)
    skipped()
    yield from parts


class Stream:
    """A pass over a loader of an iterable dataset, read from rank 0's random state so that every rank sees the same."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        with loader_seeds.shared():
            own = loader_seeds.capture(*loader_seeds.CPU)
            offer = own, loader.generator.get_state() if loader.generator else None
            leader: Any = exchange("an iterable dataset", offer if world.rank() == 0 else None)[0]
            states, generator_state = leader
            if loader.generator:
                loader.generator.set_state(generator_state)
            self.origin = pytrees.fingerprint(states["torch"])
            # A stream that is the same as rank 0's is used as it is, and so advances as in one process.
            self._borrowed = {
                name: state
                for name, state in states.items()
                if pytrees.fingerprint(state) != pytrees.fingerprint(own[name])
            }
            with loader_seeds.borrowing(self._borrowed):
                self._batches = iter(loader)
        self._in_process = loader.num_workers == 0

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Any:
        if not self._in_process:
            return next(self._batches)
        with loader_seeds.shared(), loader_seeds.borrowing(self._borrowed):
            return next(self._batches)

    def checked(self, digest: Callable[[Any], str]) -> Iterator[Any]:
        """The batches, with a notice if the ranks' first ones differ."""
        first = list(itertools.islice(self, 1))
        if len(set(exchange("an iterable dataset", digest(first[0]) if first else None))) > 1:
            _host.current.notice(
                "an iterable dataset yields different samples on each rank, and each rank keeps only its part of "
                "them, so samples are lost or repeated. If the dataset splits itself between ranks, use its loader "
                "as it is. If it shuffles with a generator of its own, seed that alike on every rank. "
                f"{evidence.POINT_TO_MAP}"
            )
        while first:
            yield first.pop()  # popped, so that this frame does not keep the batch alive
        yield from self


@dataclass
class _CollatePart:
    """Collates only this rank's samples. It may run in a worker, so the sizes travel with the batch."""

    collate: Callable[[Any], Any]
    rank: int
    ranks: int
    started: bool = False

    def __call__(self, samples: list[Any]) -> tuple[tuple[int, ...], Any, str]:
        digest = "" if self.started else pytrees.fingerprint(samples)  # only the first batch is compared
        self.started = True
        sizes = sample_order.split_sizes(len(samples), self.ranks)
        return sizes, self.collate(samples[sample_order.part_or_stand_in(sizes, self.rank)]), digest


@dataclass
class _SeedWorker:
    """Workers get the same seed on every rank, and would augment alike."""

    rank: int
    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "seed", loader_seeds.diverge(self.rank))
        if self.then is not None:
            self.then(worker)
            loader_seeds.diverge(self.rank, torch.initial_seed())  # it may have seeded from the worker's number alone

"""The order in which a map-style loader visits its samples, made the same on every rank and dealt among them.

Rank 0's order holds, whatever the other ranks have drawn or seeded. It is the order of one process with the same seed.
"""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from nbddp._training import world
from nbddp._training.collectives.exchange import by_rank, exchange
from nbddp._training.data import loader_seeds

CALLER = "a prepared loader"
#: In place of a sample count that only the rank that loads the batch will learn.
UNKNOWN = -1

_FIXED = (SequentialSampler, DistributedSampler, range, list, tuple, np.ndarray, torch.Tensor)
_ONE_DRAW = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def split_sizes(total: int, ranks: int) -> tuple[int, ...]:
    """`total` in parts that differ by one at most, the larger ones first."""
    size, extra = divmod(total, ranks)
    return (size + 1,) * extra + (size,) * (ranks - extra)


def part(sizes: Sequence[int], rank: int) -> slice:
    start = sum(sizes[:rank])
    return slice(start, start + sizes[rank])


def part_or_stand_in(sizes: Sequence[int], rank: int) -> slice:
    """A rank with no sample of its own borrows the first, so that it takes the same steps as the others."""
    return part(sizes, rank) if sizes[rank] else slice(0, 1)


def outer_sampler(loader: DataLoader[Any]) -> Any:
    """The one that the loader itself iterates."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def root_sampler(loader: DataLoader[Any]) -> Any:
    """What decides the loader's order: the sampler inside a plain batch sampler, or else the outermost one."""
    outer = outer_sampler(loader)
    return outer.sampler if type(outer) is BatchSampler else outer


def shuffles(loader: DataLoader[Any]) -> bool:
    root = root_sampler(loader)
    return isinstance(root, _ONE_DRAW) or getattr(root, "shuffle", False) is True


def samplers_in(loader: DataLoader[Any]) -> list[Any]:
    """The loader's samplers, from the outside in."""
    found = [outer_sampler(loader)]
    while (inner := getattr(found[-1], "sampler", None)) is not None and not any(inner is seen for seen in found):
        found.append(inner)
    return found


def require_unsplit(loader: DataLoader[Any]) -> None:
    """Refuse a sampler that picks one rank's samples in a way that cannot be undone: most would never be seen."""
    for sampler in samplers_in(loader):
        if type(sampler) is DistributedSampler and sampler is root_sampler(loader):
            continue
        counts = [getattr(sampler, name, 1) for name in ("num_replicas", "num_processes", "world_size")]
        if any(isinstance(count, int) and count > 1 for count in counts):
            raise ValueError(
                f"the loader's {type(sampler).__name__} already splits the data between ranks. "
                "Use that loader as it is, or give it a sampler over all of the data."
            )


def unsplit(sampler: Any) -> Any:
    """A DistributedSampler's order over the whole dataset, without padding. Any other sampler as it is."""
    if type(sampler) is not DistributedSampler:
        return sampler
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return whole


def in_agreement(source: Iterator[Any], root: Any) -> Iterator[Any]:
    """Rank 0's items of `source`, which draws on the sampler `root`."""
    if type(root) in _FIXED:
        yield from source
    elif type(root) in _ONE_DRAW and not _draws_as_it_goes(root):
        yield from _first_draw(source, root)
        yield from source
    else:
        # Nothing is known of what this sampler depends on, so each item is handed round. Every rank runs its own
        # as well, which keeps the samplers' state and the shared streams in step.
        while True:
            with loader_seeds.shared():
                item = list(itertools.islice(source, 1))
            item = exchange(CALLER, item if world.rank() == 0 else [])[0]
            if not item:
                return
            yield item[0]


def _draws_as_it_goes(sampler: Any) -> bool:
    if type(sampler) is not RandomSampler or sampler.generator is None:
        return False
    return sampler.replacement or sampler.num_samples > len(sampler.data_source)


def _first_draw(source: Iterator[Any], sampler: Any) -> list[Any]:
    """torch's samplers fix the epoch's whole order with their first draw, so only that needs rank 0's state."""
    generator = sampler.generator or torch.default_generator
    with loader_seeds.shared():
        own = generator.get_state()
        states, lengths = zip(*exchange(CALLER, (own, len(sampler))), strict=True)
        if len(set(lengths)) > 1:
            raise ValueError(
                f"{CALLER}: its length differs between ranks ({by_rank(lengths)}). All need the same data."
            )
        generator.set_state(states[0])
        first = list(itertools.islice(source, 1))
        if sampler.generator is None and not torch.equal(own, states[0]):
            generator.set_state(own)  # a rank that was seeded differently keeps its stream
    return first


class RankBatches:
    """The sampler that one rank's loader runs on.

    For each item it puts every rank's sample count in `sizes`, where the loop finds it when the batch arrives.
    None there means that the item is one index of a dataset of ready-made batches.
    """

    def __init__(self, loader: DataLoader[Any], per_rank: bool) -> None:
        self._loader, self._per_rank = loader, per_rank
        self.sizes: deque[tuple[int, ...] | None] = deque()
        #: For the next pass: how many items to pass over, and what to call then.
        self.resume: tuple[int, Callable[[], None]] | None = None
        #: Batches that cannot simply be made larger are dealt out whole, one to each rank.
        self._whole = per_rank and type(outer_sampler(loader)) is not BatchSampler

    def __len__(self) -> int:
        length = len(self._batches())
        return -(-length // world.world_size()) if self._whole else length

    def __iter__(self) -> Iterator[Any]:
        self.sizes.clear()
        with loader_seeds.shared():
            source = iter(self._batches())
        agreed = in_agreement(source, root_sampler(self._loader))
        items = self._deal(agreed) if self._whole else self._split(agreed)
        return self._resumed(items) if self.resume else items

    def _resumed(self, items: Iterator[Any]) -> Iterator[Any]:
        (count, then), self.resume = self.resume or (0, lambda: None), None
        deque(itertools.islice(items, count), 0)
        self.sizes.clear()
        then()
        yield from items

    def _batches(self) -> Any:
        """The loader's batches of indices over the whole dataset, for all ranks together."""
        outer = outer_sampler(self._loader)
        if type(outer) is not BatchSampler:
            return unsplit(outer)
        scale = world.world_size() if self._per_rank else 1
        return BatchSampler(unsplit(outer.sampler), outer.batch_size * scale, outer.drop_last)

    def _split(self, batches: Iterator[Any]) -> Iterator[Any]:
        rank, ranks = world.rank(), world.world_size()
        for batch in batches:
            if (indices := self._indices(batch)) is None:
                self.sizes.append(None)
                yield batch
            else:
                sizes = split_sizes(len(indices), ranks)
                self.sizes.append(sizes)
                yield indices[part_or_stand_in(sizes, rank)]

    def _deal(self, batches: Iterator[Any]) -> Iterator[Any]:
        rank, ranks = world.rank(), world.world_size()
        while group := list(itertools.islice(batches, ranks)):
            lists = [self._indices(batch) for batch in group]
            ready_made = lists[0] is None
            sizes = tuple(UNKNOWN if ready_made else len(indices) for indices in lists)
            self.sizes.append(sizes + (0,) * (ranks - len(group)))
            items = group if ready_made else lists
            yield items[rank if rank < len(group) else 0]  # a rank that is left over borrows the first

    def _indices(self, item: Any) -> Any:
        if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
            return item
        return list(item) if self._loader.batch_sampler is not None and isinstance(item, Iterable) else None


def length_of(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except (TypeError, NotImplementedError):
        return None

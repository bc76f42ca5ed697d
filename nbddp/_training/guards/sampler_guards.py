"""The guards on DistributedSampler, on a rank: a forgotten `set_epoch`, seeds that differ, padding in evaluation.

They act at the two ends of a pass, and cost nothing for each index. What they remember is kept beside the sampler,
not on it, so it pickles as before.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from nbddp import _host
from nbddp._compat.pytorch import dataloader, ddp_steps
from nbddp._training import world
from nbddp._training.guards import naming


@dataclass(eq=False)
class _Pass:
    """One pass over a sampler, and the evidence of what it was for."""

    sampler: int  # its id
    name: str
    order: tuple[int, int] | None  # the seed and epoch; None if it does not shuffle, or once `set_epoch` was called
    padding: tuple[int, int]  # the samples handed out by all ranks, and those in the dataset
    without_grad: bool
    before: _Pass | None = None  # the last epoch, if it had the same order
    exhausted: bool = False
    trainings: int = 0
    evaluations: int = 0

    @property
    def evaluates(self) -> bool:
        return not self.trainings and (self.without_grad or self.evaluations > 0)

    @property
    def is_epoch(self) -> bool:
        """A look at the first batch is not an epoch, and the order of an evaluation does not matter."""
        return not self.evaluates and (self.exhausted or self.trainings > 1)

    @property
    def repeats(self) -> bool:
        # Workers read ahead, so they may exhaust a look at a short dataset. It then trains less than its neighbour.
        return self.before is not None and self.is_epoch and bool(self.trainings) == bool(self.before.trainings)


_last: weakref.WeakKeyDictionary[DistributedSampler[Any], _Pass] = weakref.WeakKeyDictionary()
_open: _Pass | None = None
_said: set[tuple[str, object]] = set()  # in this cell


def install() -> None:
    dataloader.patch_sampler(_iterate, _set_epoch)
    ddp_steps.observe_forward(_saw_forward)


def _iterate(original: Callable[..., Iterator[Any]], sampler: DistributedSampler[Any]) -> Iterator[Any]:
    indices = original(sampler)
    wanted = any(naming.active(guard, ranks=1) for guard in ("set_epoch", "sampler_seed", "padding"))
    return _Watched.over(sampler, indices) if wanted and isinstance(sampler, Hashable) else indices


def _set_epoch(original: Callable[..., None], sampler: DistributedSampler[Any], epoch: int) -> None:
    if isinstance(sampler, Hashable) and sampler in _last:
        _last[sampler].order = None
    original(sampler, epoch)


def _saw_forward(wrapper: object, inputs: object, output: object) -> None:
    """A DDP model ran. That tells what the latest pass is for, even where `no_grad` is inside the loop."""
    # Workers read ahead, so a short pass may be exhausted before its first batch is used.
    if _open is None or (_open.exhausted and (_open.trainings or _open.evaluations)):
        return
    if torch.is_grad_enabled():
        _open.trainings += 1
        if _open.trainings <= 2:
            _judge(_open)
    else:
        _open.evaluations += 1


def end_cell() -> None:
    _close()
    _said.clear()


class _Watched(itertools.chain):  # type: ignore[type-arg]
    """The sampler's indices, between two empty iterators that report when they are reached."""

    _indices: Any

    @classmethod
    def over(cls, sampler: DistributedSampler[Any], indices: Iterator[Any]) -> _Watched:
        this: _Pass | None = None

        def begin() -> None:  # at the first index: a loader with workers makes an iterator that it never uses
            nonlocal this
            this = _begin(sampler)

        def end() -> None:
            if this:
                this.exhausted = True

        watched = cls(iter(begin, None), indices, iter(end, None))  # each is called once, and yields nothing
        watched._indices = indices
        return watched

    def __reduce__(self) -> Any:
        return self._indices.__reduce__()

    def __length_hint__(self) -> Any:
        return self._indices.__length_hint__()


def _begin(sampler: DistributedSampler[Any]) -> _Pass:
    global _open
    _close()
    name = naming.describe(
        "DistributedSampler", itself=lambda value: value is sampler, owner=lambda value: _loads_with(value, sampler)
    )
    order = (sampler.seed, sampler.epoch) if sampler.shuffle else None
    samples = len(sampler.dataset)  # type: ignore[arg-type]
    this = _Pass(id(sampler), name, order, (sampler.total_size, samples), without_grad=not torch.is_grad_enabled())
    last = _last.get(sampler)
    if order and last and last.order == order and samples > 1:
        was_a_look = not last.is_epoch or (last.before is not None and last.before.trainings > 0 == last.trainings)
        this.before, last.before = last.before if was_a_look else last, None
    _open = _last[sampler] = this

    spans_ranks = sampler.num_replicas == world.world_size()
    if order and spans_ranks and naming.active("sampler_seed") and _first_time("sampler_seed", name):
        _host.current.compare(
            f"sampler_seed {name}",
            str(sum(order)),
            if_different=f"{name} has a different seed or epoch on each rank, so the ranks' samples overlap and "
            "others are never seen. Give it the same `seed` on every rank; it splits the data itself.",
        )
    return this


def _close() -> None:
    global _open
    this, _open = _open, None
    if this is not None:
        _judge(this)


def _judge(this: _Pass) -> None:
    handed_out, samples = this.padding
    if this.evaluates:
        if handed_out > samples and naming.active("padding") and _first_time("padding", this.sampler):
            _host.current.notice(
                f"{this.name} pads {samples} samples to {handed_out} by repeating some, and is used without gradients, "
                "so metrics count those twice. To evaluate, use nbddp.shard(loader) and nbddp.gather."
            )
    elif this.repeats and naming.active("set_epoch", ranks=1) and _first_time("set_epoch", this.sampler):
        _host.current.notice(
            f"{this.name} is iterated again without set_epoch, so every epoch has the same order. "
            "Call the sampler's set_epoch(epoch) before each epoch, or use nbddp.prepare(loader)."
        )


def _first_time(guard: str, subject: object) -> bool:
    new = (guard, subject) not in _said
    _said.add((guard, subject))
    return new


def _loads_with(value: Any, sampler: object) -> bool:
    if not issubclass(type(value), DataLoader):  # isinstance would wake a lazy proxy
        return False
    return value.sampler is sampler or getattr(value.batch_sampler, "sampler", None) is sampler

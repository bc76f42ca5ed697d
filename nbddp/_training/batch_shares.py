"""Which part of which batch this rank is working on, so that a prepared model can weigh its gradients. Runs on ranks.

A prepared loader marks the tensors of each batch with its `Share`. A model that is given those tensors, or views
of them, knows its weight for certain. Otherwise the batch drawn last by a running loop is assumed, or among
batches that were kept the one of that size, with a notice wherever another batch could be meant. Nothing here
communicates: every rank knows every rank's part.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from nbddp import _host
from nbddp._compat.pytorch.autograd import base_of
from nbddp._training import pytrees


@dataclass(eq=False)
class Share:
    """This rank's part of one batch, and what became of it."""

    sizes: tuple[int, ...]  # real samples on each rank
    rank: int
    loader: int = 0  # its id
    without_grad: bool = False  # drawn so, and not in the middle of another loop
    reweighed: bool = False  # its loss went through `mean`, with weights
    evaluated: bool = False  # drawn, or given to a model, without gradients
    forwarded: bool = False  # given to a model with gradients
    in_training: bool = False  # it, or an earlier batch of its loop, was forwarded
    trained: bool = False  # reached by a backward pass
    idle: bool = False  # kept while training went on with later batches, as by a look at the first batch
    drawn: int = 0  # the clock then
    tensors: int = 0  # how many of its tensors are still alive
    before: Share | None = None  # the loop's previous batch

    def __post_init__(self) -> None:
        self.local = self.sizes[self.rank]
        self.total = sum(self.sizes)
        self.even = self.sizes.count(self.local) == len(self.sizes)
        self.has_stand_in = not self.even and 0 in self.sizes
        #: Times this, and averaged over ranks, each rank's mean adds up to the mean over the batch.
        self.weight = 1.0 if self.even else self.local * len(self.sizes) / self.total


#: Advances whenever a batch is drawn or a loop ends. What was chosen at an earlier time has lapsed.
clock = 0

_running: dict[object, Share] = {}  # each running loop's batch, the latest last
_sharding: set[object] = set()
_marks: dict[int, tuple[Share, weakref.ref[torch.Tensor]]] = {}  # by the id of a batch's tensor
_unused: dict[tuple[int, ...], Share] = {}  # of each split, the latest batch that is alive and that no model has seen
_chosen: tuple[int, Share | None] = (-1, None)
_passed_over: list[Share] = []  # batches with stand-ins that a loop has left behind untrained
_kept: list[Share] = []  # a batch of each split, of loops that are over and whose batches live on, as in `cycle`
_cell_began = 0  # the clock then
#: The samples that each rank had from loops in a fixed order, whose results `gather` would put out of it.
_dealt: set[tuple[int, ...]] = set()


def weight_of(share: Share | None) -> float:
    return share.weight if share else 1.0


def weigh_alike(one: Share | None, other: Share | None) -> bool:
    """Whether the two give every rank the same weight. All ranks reach the same answer."""
    if one is None or other is None or one.even or other.even:
        return (one is None or one.even) and (other is None or other.even)
    return all(a * other.total == b * one.total for a, b in zip(one.sizes, other.sizes, strict=False))


def drew(loop: object, share: Share, batch: object) -> None:
    """`loop` is about to hand out `batch`."""
    global clock
    clock += 1
    _running[loop] = share
    _sharding.clear()  # a shard's iterator may be kept while training goes on
    if len(share.sizes) == 1:
        return
    share.evaluated = not torch.is_grad_enabled()
    share.without_grad = share.evaluated and len(_running) == 1
    share.drawn = clock
    if share.before:
        share.in_training = share.before.in_training
        share.before.before = None  # or the chain would grow with each batch
    for tensor in pytrees.tensors_in(batch):
        if (key := id(tensor)) in _marks:  # a dataset of ready-made batches hands out the same tensors again
            _unmark(key)
        _marks[key] = share, weakref.ref(tensor, functools.partial(_unmark, key))
        share.tensors += 1
        _unused[share.sizes] = share


def left(loop: object, *, finished: bool) -> None:
    """`loop` is done with its batch: it `finished` the body for it, or was abandoned."""
    global clock
    share = _running.pop(loop, None)
    _sharding.discard(loop)
    if share is None:
        return
    clock += 1
    if share.forwarded and (_running or _unused):
        for other in (*_running.values(), *_unused.values()):
            if other.drawn < share.drawn:
                other.idle = True
    if share.has_stand_in and not share.trained:
        if share.evaluated and not share.forwarded:
            _point_to_shard()
        elif finished:
            # Its backward pass may be still to come, so it is judged when the cell ends.
            _passed_over[:] = [earlier for earlier in _passed_over[-7:] if not earlier.trained]
            _passed_over.append(share)


def ended(firsts: Mapping[tuple[int, ...], Share], steps: Counter[tuple[int, ...]], *, in_order: bool) -> None:
    """A loop is over. For each split it has the first batch, and the number of them."""
    first = next(iter(firsts.values()))
    if first.tensors:
        _kept[:] = [share for share in (*_kept, *firsts.values()) if share.tensors]
    if in_order and steps.total() > 1 and not first.trained:
        ranks = range(len(first.sizes))
        _dealt.add(tuple(sum(count * max(sizes[rank], 1) for sizes, count in steps.items()) for rank in ranks))


def were_dealt(rows: tuple[int, ...]) -> bool:
    """Whether a loop that is over, and did not train, gave the ranks that many samples out of several batches."""
    return rows in _dealt and all(share.sizes != rows for share in _running.values())


def forget_dealt() -> None:
    """Results are being made in another way, and may have as many rows."""
    _dealt.clear()


def sharding(loop: object) -> None:
    """`loop` hands out batches of a shard, of which the ranks may have different numbers."""
    _sharding.add(loop)
    forget_dealt()


def in_shard() -> bool:
    return bool(_sharding)


def of_loop(loop: object) -> Share | None:
    return _running.get(loop)


def current() -> Share | None:
    """The batch drawn last by a running loop, unless that loop only evaluates while another is in mid-step."""
    running = list(reversed(_running.values()))
    if not running:
        return None
    latest = running[0]
    if latest.evaluated and not latest.in_training:
        for share in running:
            if share.in_training and not (share.trained or share.idle):
                return share
    return latest


def in_use() -> Share | None:
    """The batch that a model was last given, unless a loop has moved on since."""
    return _chosen[1] if _chosen[0] == clock else current()


def evaluating(inputs: Sequence[torch.Tensor]) -> Share | None:
    """A model is given `inputs` without gradients. Returns their batch, if its whole loop runs so."""
    shares = _marked(inputs)
    if not shares and not _sharding:
        shares = list(_running.values())[-1:]
    for share in shares:
        share.evaluated = True
        _use(share)
    if not shares:
        forget_dealt()
    return shares[0] if shares and shares[0].without_grad and shares[0] is current() else None


def training(inputs: Sequence[torch.Tensor]) -> Share | None:
    """A model is given `inputs` with gradients. Which batch are they from?"""
    global _chosen
    marked = _marked(inputs)
    share = marked[0] if marked else current()
    if not marked and _kept and not _sharding and (kept := _still_kept()):
        share, others = _by_size(share, kept, inputs)
    else:
        others = marked[1:] if marked else _rivals(share, inputs)
    if share:
        share.forwarded = share.in_training = True
        _use(share)
    if others and not all(weigh_alike(share, other) for other in others):
        _host.current.notice(
            "a prepared model cannot tell which of several unevenly split batches its input is from, so it may weigh "
            "it wrongly. Pass it each batch's own tensors, or use drop_last=True and a batch size that the number of "
            "ranks divides."
        )
    _chosen = clock, share
    return share


def reset() -> None:
    """The cell is over: no loop is running, even if its iterator is still referenced."""
    global clock, _cell_began
    for loop in list(_running):
        left(loop, finished=False)
    _cell_began = clock = clock + 1
    _sharding.clear()
    if not all(share.trained for share in _passed_over):
        _point_to_shard()
    _passed_over.clear()


def _marked(inputs: Sequence[torch.Tensor]) -> list[Share]:
    marks = [_marks.get(id(tensor)) or _marks.get(id(base_of(tensor))) for tensor in inputs]
    return [mark[0] for mark in marks if mark]


def _unmark(key: int, _: object = None) -> None:
    if mark := _marks.pop(key, None):
        mark[0].tensors -= 1
        if not mark[0].tensors:
            _use(mark[0])


def _use(share: Share) -> None:
    if _unused.get(share.sizes) is share:
        _unused.pop(share.sizes, None)


def _rivals(assumed: Share | None, inputs: Sequence[torch.Tensor]) -> list[Share]:
    """Batches that are still to be trained on, and from which the inputs could have been computed just as well."""
    if not inputs or not (_unused or _running):
        return []
    rivals = [share for share in _running.values() if not share.trained]
    rows = _rows(inputs)
    if assumed is None or max(assumed.local, 1) not in rows:
        kept = [*_unused.values(), assumed and assumed.before]  # as by a loop that reads one batch ahead
        rivals += [share for share in kept if share and share.tensors and max(share.local, 1) in rows]
    return [share for share in rivals if not share.idle and (share.forwarded or not share.evaluated)]


def _still_kept() -> list[Share]:
    _kept[:] = [share for share in _kept if share.tensors]
    running = {share.loader for share in _running.values()}
    return [share for share in _kept if share.loader not in running and (share.forwarded or not share.evaluated)]


def _by_size(
    assumed: Share | None, kept: list[Share], inputs: Sequence[torch.Tensor]
) -> tuple[Share | None, list[Share]]:
    """The batch with as many rows as the inputs, if that tells on every rank; and the others that could be meant."""
    rows, rivals = _rows(inputs), _rivals(assumed, inputs)
    candidates = [*filter(None, [assumed]), *kept]
    fitting = [share for share in candidates if max(share.local, 1) in rows]
    if not fitting:
        fits_elsewhere = any(not rows.isdisjoint(share.sizes) for share in kept)
        reshaped = bool(inputs) and len(kept) > 1 and kept[0].drawn > _cell_began
        return assumed, kept if fits_elsewhere or reshaped else rivals
    for one, other in itertools.combinations(candidates, 2):
        same_rows_somewhere = any(max(a, 1) == max(b, 1) for a, b in zip(one.sizes, other.sizes, strict=False))
        if same_rows_somewhere and not weigh_alike(one, other):
            return assumed, candidates
    return fitting[0], [*fitting[1:], *(share for share in rivals if max(share.local, 1) in rows)]


def _rows(inputs: Sequence[torch.Tensor]) -> set[int]:
    return {tensor.size(0) for tensor in inputs if tensor.ndim and not tensor.is_nested}


def _point_to_shard() -> None:
    _host.current.notice(
        "a prepared loader had a batch with fewer samples than there are ranks, and gave the spare ranks padding. "
        "It was used without gradients, so a sample was counted twice. To evaluate, use nbddp.shard(loader) and "
        "nbddp.gather."
    )

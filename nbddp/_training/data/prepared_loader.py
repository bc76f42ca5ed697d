"""What `prepare` makes of a DataLoader.

A prepared loader's own state is the same on every rank and holds nothing of the world, which it asks for at each
pass. So it can be copied to the notebook, or to a pool of another size, and is right there too.
Users' files hold that state as well: `loader`, `per_rank`, `_passes` and `_epochs_seen` keep their names and meanings,
and a new attribute needs a default on the class.
"""

from __future__ import annotations

import logging
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, default_collate

from nbddp._compat.pytorch.norm_layers import model_in_update_bn
from nbddp._objects import dispatch
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.data import loader_pass, loader_seeds, sample_order
from nbddp._training.data.dropped_samples import DroppedSamples
from nbddp._training.guards import evidence
from nbddp._training.model.batchnorm import with_shared_statistics

_log = logging.getLogger(__name__)

#: The readers whose workers persist, each with the number of ranks that it was made for.
_readers: weakref.WeakKeyDictionary[LoaderView, tuple[int, loader_pass.Reader]] = weakref.WeakKeyDictionary()
_loops: weakref.WeakKeyDictionary[LoaderView, object] = weakref.WeakKeyDictionary()
#: For this cell: the checkpoint that each loader is a part of.
followers: weakref.WeakKeyDictionary[PreparedLoader, Follower] = weakref.WeakKeyDictionary()


class Resume(NamedTuple):
    #: The batches that are done. None for all.
    skip: int | None
    #: Puts the random streams where they were after those.
    take_up: Callable[[], None]


class Follower(Protocol):
    def starting(self, loader: PreparedLoader) -> Resume | None: ...
    def began(self, loader: PreparedLoader) -> None: ...
    def stepped(self, loader: PreparedLoader) -> None: ...
    def ended(self, loader: PreparedLoader, finished: bool) -> None: ...


class LoaderView:
    """Stands in for a DataLoader, whose attributes (`dataset`, `batch_size`, `sampler`) show through."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        if "keras" in sys.modules:  # in a script too, it must be taught to take this
            dispatch.load_extensions()

    @property
    def num_workers(self) -> int:
        """The number of workers that this rank starts."""
        return loader_pass.workers_per_rank(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and "loader" in vars(self) and name in vars(self.loader):
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)


class PreparedLoader(LoaderView):
    """A DataLoader whose batches are split between the ranks, and arrive on this rank's device."""

    def __init__(self, loader: DataLoader[Any], per_rank: bool) -> None:
        self.per_rank = per_rank
        super().__init__(loader)
        self._passes = 0
        self._epochs_seen: list[object] = []

    @property
    def local_samples(self) -> int:
        """Inside the loop: this rank's real samples in the current batch. 0 if it has a stand-in."""
        return self._share().local

    @property
    def global_samples(self) -> int:
        """Inside the loop: the samples in the current batch, on all ranks together."""
        return self._share().total

    def __len__(self) -> int:
        return len(loader_pass.Reader(self.loader, self.per_rank))

    def __repr__(self) -> str:
        return f"nbddp.prepare({self.loader!r}{', per_rank=True' * self.per_rank})"

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: `iter(loader)` draws a seed at once, and zipped loaders must draw in that same order.
        follower = followers.get(self)
        resume = follower.starting(self) if follower else None
        self._advance_epochs()
        with loader_seeds.shared():
            parts, salt = self._start(resume)
        self._passes += 1
        self._epochs_seen = [_epoch_of(source) for source in self._reshufflers()]
        batches = self._run(parts, salt, follower, resume)
        if world.world_size() == 1:
            return batches
        evidence.note(evidence.PREPARED_LOOP)
        model = model_in_update_bn()
        return batches if model is None else with_shared_statistics(batches, model)

    def _start(self, resume: Resume | None) -> tuple[Iterator[loader_pass.Part], object]:
        ranks, generator = world.world_size(), self.loader.generator
        made_for, reader = _readers.get(self, (0, None))
        resumed = reader is not None and made_for == ranks
        _log.debug("pass %d of a loader, on %d rank(s); workers resumed: %s", self._passes, ranks, resumed)
        if reader is None or not resumed:
            reader = loader_pass.Reader(self.loader, self.per_rank)
            if self.loader.persistent_workers:
                _readers[self] = ranks, reader
        if resume is None:
            parts, origin = reader.start()
        elif resume.skip is None:
            parts, origin = reader.start(sys.maxsize)
        else:  # a world of one has no private streams, so its sampler must first have drawn from the same ones
            parts, origin = reader.start(resume.skip, resume.take_up if ranks == 1 else lambda: None)
        # The global stream moves with each pass, unless the loader has a generator or workers to resume.
        return parts, (origin, generator and generator.get_state(), resumed and self._passes)

    def _run(
        self, parts: Iterator[loader_pass.Part], salt: object, follower: Follower | None, resume: Resume | None
    ) -> Iterator[Any]:
        rank, several, device = world.rank(), world.world_size() > 1, world.device()
        loop = _loops[self] = object()  # what the shares and the seeds know this pass by
        share, finished = None, False
        firsts: dict[tuple[int, ...], batch_shares.Share] = {}
        steps: Counter[tuple[int, ...]] = Counter()
        collates = several and self.loader.batch_sampler is not None and self.loader.collate_fn is not default_collate
        drops = DroppedSamples() if collates else None
        try:
            if follower:
                follower.began(self)
            if resume and several:
                loader_seeds.enter(loop, salt)
                resume.take_up()
            while True:
                if several and not loader_seeds.is_private(loop):  # at the start, and when resumed in a later cell
                    loader_seeds.enter(loop, salt)
                if (part := next(parts, None)) is None:
                    finished = True
                    if follower:
                        follower.ended(self, finished=True)
                    return
                sizes, batch = part
                if device.type != "cpu":
                    batch = pytrees.to_device(batch, device)
                share = batch_shares.Share(sizes, rank, id(self), before=share if several else None)
                firsts.setdefault(sizes, share)
                steps[sizes] += 1
                batch_shares.drew(loop, share, batch)
                if drops:
                    drops.drew(share, batch)
                yield batch
                if drops:
                    drops.left()
                batch_shares.left(loop, finished=True)
                if follower:
                    follower.stepped(self)
        finally:
            batch_shares.left(loop, finished=False)
            loader_seeds.leave(loop)
            if follower:
                follower.ended(self, finished=False)
            if several and steps.total() > (0 if finished else 1):  # a look at the first batch is no loop
                batch_shares.ended(firsts, steps, in_order=not sample_order.shuffles(self.loader))

    def outline(self) -> list[str]:
        """What must be the same for a checkpoint's place in it to mean the same."""
        length = sample_order.length_of(self.loader.dataset)
        return [f"a loader of {length or 'unknown'} samples", f"batch_size={self.loader.batch_size}"]

    def position(self) -> dict[str, Any]:
        """All that the next pass's order depends on, but for the global streams."""
        epochs = [getattr(source, "epoch", None) for source in self._reshufflers()]
        return {
            "passes": self._passes,
            "epochs": [int(epoch) if isinstance(epoch, int | torch.Tensor) else None for epoch in epochs],
            "epochs_seen": list(self._epochs_seen),
            "generators": [generator.get_state() for generator in self._generators()],
            "has_workers": self in _readers,
        }

    def go_to(self, position: dict[str, Any]) -> None:
        _readers.pop(self, None)
        if position["has_workers"]:  # starting them draws a seed, which the run that goes on had drawn long before
            with loader_seeds.shared(), loader_seeds.borrowing(loader_seeds.capture_all()):
                self._start(None)
        self._passes, self._epochs_seen = position["passes"], list(position["epochs_seen"])
        for source, epoch in zip(self._reshufflers(), position["epochs"], strict=True):
            if epoch is not None or self._passes > 1:
                source.set_epoch(self._passes - 1 if epoch is None else epoch)
        for generator, state in zip(self._generators(), position["generators"], strict=True):
            generator.set_state(state.clone())

    def _generators(self) -> list[torch.Generator]:
        owners = (self.loader, *sample_order.samplers_in(self.loader))
        held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return list(dict.fromkeys(value for value in held if isinstance(value, torch.Generator)))

    def _share(self) -> batch_shares.Share:
        if (share := batch_shares.of_loop(_loops.get(self))) is None:
            raise RuntimeError("A prepared loader has a current batch only inside a loop over it.")
        return share

    def _reshufflers(self) -> list[Any]:
        sources = [*sample_order.samplers_in(self.loader), self.loader.dataset]
        return [source for source in sources if callable(getattr(source, "set_epoch", None))]

    def _advance_epochs(self) -> None:
        """Call `set_epoch` on whatever has one and has not moved on since the last pass."""
        for source, seen in zip(self._reshufflers(), self._epochs_seen, strict=False):
            if _epoch_of(source) == seen:
                source.set_epoch(seen + 1 if isinstance(seen, int) else self._passes)


def forget_workers() -> None:
    """Let persistent workers go. They hold a copy of the dataset, which the next cell may have changed."""
    _readers.clear()
    followers.clear()


def _epoch_of(source: Any) -> object:
    """The epoch that `source` was set to; failing that, whatever numbers of its own could be holding it."""
    epoch = getattr(source, "epoch", None)
    if isinstance(epoch, (int, torch.Tensor)):
        return int(epoch)
    return {name: value for name, value in getattr(source, "__dict__", {}).items() if isinstance(value, int)}

"""The insides of torch's DataLoader, and the patches on its DistributedSampler. Runs wherever a loader is split."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbddp._compat.features import Feature

PERSISTENT_WORKERS = Feature(
    "Copying a DataLoader without its workers",
    "torch",
    "nbddp.prepare and nbddp.shard take only loaders with persistent_workers=False",
    probe=lambda: "_iterator" in vars(DataLoader(range(0))),  # type: ignore[arg-type]
)


def copy_loader(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy with other settings and no workers yet. Building a new loader would need a subclass's own arguments."""
    if loader.persistent_workers:
        PERSISTENT_WORKERS.require()  # the original's workers would hand every rank the whole batch
    clone = copy.copy(loader)
    vars(clone).update(_iterator=None, **settings)  # DataLoader refuses the assignment of most of them
    return clone


_ITER, _SET_EPOCH = "torch.utils.data:DistributedSampler.__iter__", "torch.utils.data:DistributedSampler.set_epoch"
SAMPLER_PASSES = Feature(
    "Observing DistributedSampler",
    "torch",
    "the set_epoch, sampler_seed and padding guards are off",
    needs=(_ITER, _SET_EPOCH),
)


def patch_sampler(iterate: Callable[..., Iterator[Any]], set_epoch: Callable[..., None]) -> None:
    """Each is given the original method first."""
    SAMPLER_PASSES.install({_ITER: iterate, _SET_EPOCH: set_epoch})


BATCHES = Feature(
    "Timing a DataLoader",
    "torch",
    "`--profile` counts the wait for data among the rest",
    needs=["torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "torch.utils.data:DataLoader.__iter__"],
)


def around_batches(replacement: Callable[..., Any]) -> contextlib.ExitStack:
    return BATCHES.patched(dict.fromkeys(BATCHES.needs, replacement))

"""Whether the ranks have given `prepare` the same data, rather than a fold each. Runs on every rank together.

Loading a sample may be slow, or open a file that workers would then share. So the ranks first compare a glance at what
their datasets hold. Only where that differs, as it also does for a device or a cache, do they compare some samples.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import numbers
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from nbddp._objects.origins import is_library_file
from nbddp._training import pytrees
from nbddp._training.collectives.exchange import exchange
from nbddp._training.data import loader_pass, loader_seeds, sample_order

_log = logging.getLogger(__name__)

_MOST_OBJECTS, _MOST_SAMPLES, _SECONDS = 4096, 128, 1.0
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
#: For each sample, a digest of each of its parts; None for a part that is another each time that it is loaded.
Samples = list[list[str | None]]


def selection(loader: DataLoader[Any]) -> str:
    """A digest of what picks the loader's samples, as far as that can be read without running it."""
    root, dataset = sample_order.root_sampler(loader), loader.dataset
    picks: list[Any] = [getattr(sample_order.outer_sampler(loader), "batch_size", None), loader.drop_last]
    if isinstance(root, SubsetRandomSampler):
        picks.append(_rows(root.indices))
    elif isinstance(root, _LISTS):
        picks.append(_rows(root))
    elif isinstance(root, DistributedSampler):
        picks += [root.shuffle, root.shuffle and root.seed]
    while isinstance(dataset, Subset):
        picks.append(_rows(dataset.indices))
        dataset = dataset.dataset
    return pytrees.fingerprint(picks)


def drawn_from(loader: DataLoader[Any]) -> str:
    """A digest of the weights or indices that the sampler holds. It may have shuffled those on each rank."""
    root = sample_order.root_sampler(loader)
    if isinstance(root, WeightedRandomSampler):
        return pytrees.fingerprint(root.weights)
    held = []
    for name, value in getattr(root, "__dict__", {}).items():
        if name not in ("data_source", "dataset") and value is not loader.dataset and isinstance(value, _LISTS):
            first = value[0] if sample_order.length_of(value) else None
            if isinstance(first, numbers.Integral) or getattr(first, "dtype", None) is torch.int64:
                with contextlib.suppress(TypeError, ValueError):  # not every item is an index
                    held.append(np.sort(np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value), None))
    return pytrees.fingerprint(held)


def glance(loader: DataLoader[Any]) -> str:
    """A digest of the dataset's attributes, and of the variables that its code reads. It loads no sample."""
    if loader_pass.is_stream(loader):
        return ""  # its first batch is compared when it is read
    pending: deque[Any] = deque([loader.dataset])
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used again
    found = []
    for _ in range(_MOST_OBJECTS):
        if not pending:
            break
        value = pending.popleft()
        if isinstance(value, (str, bytes, numbers.Number, PurePath)):
            found.append(str(value[:256] if isinstance(value, (str, bytes)) else value))
        elif id(value) not in seen:
            seen[id(value)] = value
            try:
                own, inside = _contents(value)
            except Exception:  # a user's container may raise anything, and then says nothing about the data
                _log.debug("a %s in a dataset cannot be looked into", type(value).__name__, exc_info=True)
            else:
                found.append(own)
                pending += inside
    return pytrees.fingerprint(found)


def samples_differ(caller: str, loader: DataLoader[Any]) -> bool:
    """From the same random state, so that augmentation is no difference. Every rank gets the same answer."""
    try:
        # As the loader would: in a worker if it has any. Its own generator leaves the user's streams alone.
        workers = min(loader.num_workers, 1)
        options: dict[str, Any] = {
            "num_workers": workers,
            "multiprocessing_context": loader.multiprocessing_context if workers else None,
            "worker_init_fn": loader.worker_init_fn,
            "collate_fn": _load,
            "generator": torch.Generator(),
        }
        probe: Any = [_Probe(loader.dataset)]
        (own,) = DataLoader(probe, None, **options)
    except Exception:  # it may not be indexed by numbers. If it is broken, the loop raises where the user expects it
        _log.debug("a dataset's samples cannot be compared", exc_info=True)
        own = []
    everyones: list[Samples] = exchange(caller, own)
    random = {place for samples in everyones for parts in samples for place, part in enumerate(parts) if part is None}
    for same_index in zip(*everyones, strict=False):
        fixed = {tuple(part for place, part in enumerate(parts) if place not in random) for parts in same_index}
        if len(fixed) > 1:
            return True
    return False


class _Probe:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset


def _load(probe: _Probe) -> Samples:
    samples: Samples = []
    deadline = time.monotonic() + _SECONDS
    for index in _spread(len(probe.dataset), _MOST_SAMPLES):
        once, again = (_digests(probe.dataset, index) for _ in range(2))
        samples.append([a if a == b else None for a, b in itertools.zip_longest(once, again)])
        if len(samples) >= 8 and time.monotonic() > deadline:
            break
    return samples


def _digests(dataset: Any, index: int) -> list[str]:
    with loader_seeds.borrowing(loader_seeds.seeded(index)):
        sample = dataset[index]
    parts = sample.values() if isinstance(sample, Mapping) else sample if type(sample) is tuple else [sample]
    return [pytrees.fingerprint(_attributes(part) or part) for part in parts]


def _attributes(part: Any) -> dict[str, Any] | None:
    """Those of a graph or another record, which `fingerprint` would pass over."""
    return None if isinstance(part, (*_LISTS, Mapping)) else getattr(part, "__dict__", None)


def _contents(value: Any) -> tuple[Any, Sequence[Any]]:
    """What is to be digested of one object, and the objects inside it."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        rows = value[_spread(len(value), 32)] if value.ndim else value
        return (value.shape, [row.reshape(-1)[:4096] for row in rows] if value.ndim > 1 else rows), _objects(rows)
    if isinstance(value, (list, tuple, range)):
        return len(value), [value[index] for index in _spread(len(value), 32)]
    if isinstance(value, dict):
        return len(value), list(itertools.islice(value.values(), 32))
    if hasattr(type(value), "iloc"):
        return len(value), [value.iloc[_spread(len(value), 32)].to_numpy()]
    if inspect.isfunction(value):
        if is_library_file(value.__code__.co_filename):
            return "", []
        read = inspect.getclosurevars(value)
        return "", [*read.nonlocals.values(), *read.globals.values()]
    if inspect.ismodule(value) or inspect.isclass(value):
        return "", []
    of_class = [item for name, item in vars(type(value)).items() if name == "__getitem__" or name[0] != "_"]
    slots = [getattr(value, item.__name__, None) for item in of_class if inspect.ismemberdescriptor(item)]
    users = [item for item in of_class if inspect.isfunction(item) or isinstance(item, (*_LISTS, numbers.Number, str))]
    return type(value).__name__, [*getattr(value, "__dict__", {}).values(), *slots, *users]


def _objects(rows: Any) -> list[Any]:
    return rows.ravel()[:256].tolist() if isinstance(rows, np.ndarray) and rows.dtype.hasobject else []


def _rows(sequence: Any) -> list[Any]:
    return [len(sequence), [sequence[index] for index in _spread(len(sequence), 256)]]


def _spread(length: int, count: int) -> list[int]:
    """Indices of which any first few lie all over the range: two folds may differ only in the middle."""

    def halvings() -> Iterator[int]:
        yield from (0, length - 1)
        for depth in range(1, count.bit_length()):
            yield from (length * odd >> depth for odd in range(1, 1 << depth, 2))

    return list(dict.fromkeys(halvings()))[:count] if length else []

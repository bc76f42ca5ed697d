"""Scans some of a script's variables, as a pool's rank would. Runs in each of an exported script's processes.

A scan enters no name but those that it is given, and no object that belongs to its process. Processes that did the
same get the same records under the same keys, whichever GPU each has.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from nbddp import _host
from nbddp._objects import refusals
from nbddp._objects.kinds.dtensors import is_shard
from nbddp._objects.scan import Scan
from nbddp._objects.table import Table
from nbddp._protocol.records import Key, Kind, Trait

#: Their objects hold descriptors, or ids of processes and threads. Pickle takes some, but each rank needs its own.
_OF_ONE_PROCESS = (
    *("asyncio.", "concurrent.", "logging.", "multiprocessing.", "queue.", "subprocess.", "tempfile.", "threading."),
    *("torch.distributed.", "torch.utils.tensorboard.", "accelerate.state.", "matplotlib.", "tqdm.", "wandb."),
)


@contextlib.contextmanager
def as_rank(device: torch.device) -> Iterator[None]:
    """Scans and patches in the block take any GPU to mean this one."""
    before, _host.current.device = _host.current.device, str(device)
    try:
        yield
    finally:
        _host.current.device = before


def visit(scan: Scan, names: Collection[str], known: Iterable[Key] = ()) -> None:
    """Encode what `names` reach, and then the `known` objects, which no name may lead to any more.

    A new object's key comes from the first path to it. So one name is finished before the next is begun: `mine =
    models[rank]` then does not give different models the same key, provided that `models` comes first.
    """
    fence = _Fence(scan, names)
    for roots in (*([name] for name in names), known):
        for key in scan.visit(roots, avoid=fence):
            if isinstance(key, int):
                scan.records[key] = scan.opaque(key, "it belongs to the process that made it")


def ignore_new_aliases(scan: Scan, keys: Iterable[Key]) -> None:
    """Put back the last record of those among `keys` that only seem to have changed.

    A bulk container or a DataFrame holds a part in line until a scan meets that part by another path, and refers to it
    from then on. Taken for a write, that would cost every rank its own value.
    """
    entries = scan.table.entries
    for key in keys:
        new, old = scan.records.get(key), entries[key].record if key in entries else None
        if isinstance(key, str) or not (new and old) or set(new.refs).issubset(old.refs):
            continue
        as_then = Table(scan.table.namespace, in_notebook=False)
        for known in entries.keys() & {key, *old.refs}:
            as_then.put(known, entries[known])
        again = Scan(as_then, 0, per_rank=[key])
        again.visit([key], only=[key])
        if again.records[key].same(old):
            scan.records[key] = old
            scan.sources.update(again.sources)


def mark_read_only(scan: Scan) -> None:
    """An array over another object's read-only memory, such as Arrow's or an image's, can only be made anew."""
    for key, record in scan.records.items():
        if record.kind is Kind.ARRAY and not (scan.objects[key].flags.writeable or scan.objects[key].flags.owndata):
            record.traits |= Trait.FIXED


def leave_unpicklable(scan: Scan) -> None:
    """End a scan: a library's object with a part that cannot be pickled stays with its rank, as a whole."""
    if not scan.failures:
        return
    for key, record in scan.records.items():
        # Each rank has built a loader of its own, so the rest of a dataset with an open file can still be made equal.
        if issubclass(type(scan.objects[key]), torch.utils.data.DataLoader):
            record.traits &= ~Trait.LIBRARY
    refusals.spread_failures(scan)
    scan.records = refusals.without_orphans(scan, scan.records)


def definitions(namespace: Mapping[str, Any]) -> set[str]:
    """The names of the notebook's classes and functions. A closure is data too, and may hold a whole model."""

    def is_code(value: Any) -> bool:
        return issubclass(type(value), type) or (type(value) is types.FunctionType and not value.__closure__)

    return {name for name, value in namespace.items() if is_code(value) and value.__module__ == "__main__"}


def is_of_one_process(obj: object) -> bool:
    cls = type(obj)
    if issubclass(cls, torch.Tensor):
        return is_shard(obj)
    return f"{cls.__module__}.".startswith(_OF_ONE_PROCESS) and not issubclass(cls, torch.nn.Module)


class _Fence:
    """Holds the keys that a scan is not to enter."""

    def __init__(self, scan: Scan, names: Collection[str]) -> None:
        self._objects, self._names = scan.objects, names

    def __contains__(self, key: object) -> bool:
        return is_of_one_process(self._objects.get(key)) if isinstance(key, int) else key not in self._names

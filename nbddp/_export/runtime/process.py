"""What an exported script's cells share apart from variables: settings, logged metrics and standard output."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator

import torch

from nbddp._export.runtime.group import Group
from nbddp._objects.scan import import_submodules
from nbddp._process_state import setting_table
from nbddp._rules.seeds import STREAMS
from nbddp._training import metrics


@contextlib.contextmanager
def shared_settings(group: Group, source: int, receivers: Collection[int]) -> Iterator[None]:
    """What the block does on `source` to the directory, the environment or torch's settings is so on `receivers`."""
    before = setting_table.snapshot()
    yield
    changes = group.broadcast(setting_table.difference(setting_table.snapshot(), before), source)
    if group.rank in receivers:
        setting_table.apply({name: value for name, value in changes.items() if name not in STREAMS})


def share_submodules(group: Group, source: int, receivers: Collection[int], bound: Iterable[object]) -> None:
    """`import a.b` binds only `a`. The receivers import what `source` has of the packages among its `bound` values."""
    packages = tuple(f"{value.__name__}." for value in bound if type(value) is types.ModuleType)
    submodules = group.broadcast([name for name in sys.modules if name.startswith(packages)], source)
    if group.rank in receivers:
        import_submodules(submodules)


@contextlib.contextmanager
def shared_history(group: Group) -> Iterator[None]:
    """If any rank logs in the block, `nbddp.history()` has the means over ranks afterwards."""
    before = metrics.steps()
    yield
    own = metrics.history() if metrics.steps() != before else {}
    lengths = group.gather({name: len(values) for name, values in own.items()})
    if any(lengths):
        metrics.curves.clear()
    for name in dict.fromkeys(name for of_rank in lengths for name in of_rank):
        table = torch.zeros(2, max(of_rank.get(name, 0) for of_rank in lengths), dtype=torch.float64, device="cpu")
        values = own.get(name, [])
        table[0, : len(values)], table[1, : len(values)] = table.new_tensor(values), 1
        total, count = group.sum(table)
        metrics.curves[name] = (total / count).tolist()


@contextlib.contextmanager
def silenced(silent: bool) -> Iterator[None]:
    """A plain cell prints once. The descriptor is redirected, since a logger made here would keep `sys.stdout`."""
    if not silent:
        yield
        return
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush()
        os.dup2(kept, 1)
        os.close(kept)


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()

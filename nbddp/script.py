"""What the scripts written by `python -m nbddp export` call. Runs in each of a script's processes.

This interface is stable: users keep their scripts, so later releases may add to it, but never change or remove.

A script is a sequence of cells. Each `*_cell` call ends the cell before it and begins its own, and every rank must
make the same calls. `uses` and `sets` are names of variables, separated by spaces: `uses` are those from before the
latest `%%ddp` cell that the cell reads or changes. `sets` are the cell's writes, which must reach the other ranks even
if they leave rank 0's value as it was:

- `x`, `x.total`, `x['total']` and `x[key]` are assigned, and `x[:]` is assigned by some other index;
- `x.reset()` and `reset()` are called;
- `x.` is overwritten in place, and `x.*` is overwritten with all that it holds.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbddp import _debug_log
from nbddp._errors import NbddpError
from nbddp._usercode import running

if TYPE_CHECKING:
    from nbddp._export.runtime.cells import Cells

__all__ = ["ddp_cell", "finish", "node_cell", "rank_0_cell", "run", "shared_cell", "shell", "start", "wrote"]

_cells: Cells | None = None


def start(namespace: dict[str, Any], backend: str | None = None) -> None:
    """Join the other ranks, as torchrun, MPI, Slurm or SageMaker describes them; with none of these, run alone.

    The backend is `NBDDP_BACKEND`, else `backend`, else smddp where that is installed, else NCCL or gloo.
    """
    global _cells
    from nbddp._export.runtime import launch_environment

    launch_environment.settle(namespace)  # before torch is imported, since it may start the interpreter again
    _debug_log.follow_environment(f"rank {os.environ['RANK']}")
    from nbddp._export.runtime import cells, group

    _cells = cells.Cells(namespace, group.join(backend))


def ddp_cell(
    *,
    on: Sequence[int] | None = None,
    uses: str = "",
    sets: str = "",
    per_rank: str = "",
    restart: bool = False,
    last: bool = False,
) -> bool:
    """Begin a `%%ddp` cell, and return whether this rank runs it. `uses` and `sets` matter only with `on`.

    per_rank: the variables that `nbddp.per_rank` will be asked for afterwards.
    restart: every rank begins with rank 0's values.
    last: no `%%ddp` cell follows, so what later cells change need not reach the other ranks.
    """
    return _started().ddp(on, uses.split(), sets.split(), per_rank.split(), restart, last)


def shared_cell(*, uses: str = "", sets: str = "", in_turn: bool = False) -> None:
    """Begin a plain cell on every rank: rank 0 first, then each other node's first rank, then the rest.

    in_turn: one rank at a time, for a cell that writes files.
    """
    _started().plain("shared", uses.split(), sets.split(), in_turn)


def node_cell(*, uses: str = "", sets: str = "") -> bool:
    """Begin a plain cell that each node's first rank runs, rank 0 first. Return whether this rank runs it."""
    return _started().plain("node", uses.split(), sets.split())


def rank_0_cell(*, uses: str = "", sets: str = "") -> bool:
    """Begin a plain cell that only rank 0 runs, for however long. Return whether this rank runs it."""
    return _started().plain("rank_0", uses.split(), sets.split())


def wrote(sets: str) -> None:
    """In a plain cell: as the cell's own `sets`, for a statement that has just run and might not have."""
    _started().wrote(sets.split())


def shell(command: str, *, capture: bool = False) -> list[str] | None:
    """`!command`, or with `capture`, `lines = !command`. In a shared cell the first kind runs once on each node."""
    return _started().shell(command, capture)


def run(line: str, namespace: dict[str, Any]) -> None:
    """`%run line`."""
    running.run(line, namespace)


def finish() -> None:
    """End the last cell, and wait for all ranks."""
    global _cells
    _started().finish()
    _cells = None


def _started() -> Cells:
    if _cells is None:
        raise NbddpError("Call script.start(globals()) before the script's first cell.")
    return _cells

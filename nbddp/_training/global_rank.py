"""`rank()` and its siblings as users see them. Runs in every process, and imports no torch.

A cell that runs `--on` one rank is a world of one for the helpers, yet that rank still has its place in the pool.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from nbddp._training import world

_left_alone = False


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Inside the block the helpers need no other rank, and these three go on giving what the launcher said."""
    global _left_alone
    _left_alone = True
    try:
        with world.alone():
            yield
    finally:
        _left_alone = False


def rank() -> int:
    """This process's number among all ranks, from 0."""
    return int(os.environ["RANK"]) if _left_alone else world.rank()


def local_rank() -> int:
    """This process's number among the ranks of its node, from 0."""
    return int(os.environ["LOCAL_RANK"]) if _left_alone else world.local_rank()


def world_size() -> int:
    """The number of ranks on all nodes together."""
    return int(os.environ["WORLD_SIZE"]) if _left_alone else world.world_size()

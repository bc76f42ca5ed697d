"""Keeps an exported script's default group from its cells' own attempts to make or end one, and hides it on request.

Runs in each of a script's processes. All of it can be undone, since the script ends its group itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbddp._compat.features import Feature
from nbddp._errors import NbddpError

KEEPING = Feature(
    "Keeping a script's group",
    "torch",
    "the cells of an exported script must not call init_process_group or destroy_process_group",
    needs=["torch.distributed:init_process_group", "torch.distributed:destroy_process_group"],
)
HIDING = Feature(
    "Hiding a script's group",
    "torch",
    "an exported script's plain cells would wait for ranks that do not run them",
    probe=lambda: bool(vars(type(dist.group))["WORLD"].fset),
)


def kept() -> contextlib.AbstractContextManager[object]:
    """Code pasted from a script makes and destroys the default group, which the later cells still need."""
    return KEEPING.patched(dict(zip(KEEPING.needs, (_init, _destroy), strict=True)))


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """In the block, `torch.distributed` says that it is not initialised."""
    HIDING.require()
    default, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = default


def _init(original: Any, *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        raise NbddpError("A plain cell is a world of one. Call init_process_group in a %%ddp cell, or never.")


def _destroy(original: Any, group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)

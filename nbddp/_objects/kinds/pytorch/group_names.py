"""Process groups, which travel by name. Runs wherever objects are scanned or patched.

New ranks make their groups again under the old names, so whatever held a group holds its successor.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from nbddp._compat.pytorch.distributed import c10d
from nbddp._objects.stand_ins import Remote

_DEFAULT = "0"


class AbsentGroup(Remote):
    """In a process that does not have the group. It can be copied, and becomes the group again on a rank that has."""

    __slots__ = ("reduced",)

    def __init__(self, name: str, size: int) -> None:
        where = (
            "is not among this pool's. Make it again" if dist.is_initialized() else "exists only on the ranks. Use it"
        )
        super().__init__(f"This process group {where} in a %%ddp cell.")
        object.__setattr__(self, "reduced", (group_named, (name, size)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__getattribute__(self, "reduced")


def reduce(group: Any) -> Any:
    if isinstance(group, AbsentGroup):
        return group.__reduce_ex__(5)
    name = group.group_name
    return group_named, (name, 0 if name == _DEFAULT else group.size())  # the default group is right at any size


def group_named(name: str, size: int) -> Any:
    for group, found in c10d.groups().items():
        if found == name and size in (0, group.size()):
            return group
    return AbsentGroup(name, size)

"""When the notebook's own `rank` or `device` wins over the one that nbddp gives a cell.

`local_rank` and `world_size` are always the pool's. A notebook's `rank` (a LoRA rank, say) wins, and so does its
`device` unless that names a GPU, which means each rank's own.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Literal

from nbddp._objects.table import UNBOUND

OVERRIDABLE = ("rank", "device")


def whose(name: str, value: Any) -> Literal["pool", "text", "notebook"]:
    """Whose value a cell gets, given the notebook's. "text" is the pool's device, as a string."""
    is_device = isinstance(value, str) or (type(value).__module__, type(value).__name__) == ("torch", "device")
    if name == "device" and is_device and re.fullmatch(r"cuda(:\d+)?", str(value)):
        return "text" if isinstance(value, str) else "pool"
    return "pool" if value is UNBOUND or name not in OVERRIDABLE else "notebook"


def notice(name: str, value: Any, of_ranks: Iterable[object]) -> str:
    """For a cell that reads the notebook's `value`. Empty if that is every rank's own anyway."""
    if {str(value)} == set(map(str, of_ranks)):
        return ""
    return (
        f"this cell reads the notebook's own `{name}` ({value!r:.40}), which is the same on every rank. "
        f"For each rank's own, use nbddp.{name}(), or `del {name}` in a plain cell."
    )

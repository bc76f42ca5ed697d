"""The names that nbddp gives a cell, and when the notebook's own `rank` or `device` wins over the pool's."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from nbddp._kernel.pool.layout import Layout
from nbddp._objects.table import PROVIDED, UNBOUND, Namespace

_MIXED_DEVICES = re.compile(r"on the same device|different from other tensors|torch\.cuda\.\w+Tensor|CUDA\w+Type")


def choose(namespace: Namespace) -> dict[str, str]:
    """For each name that is not simply the pool's: "notebook" if it is sent as "@name", "text" for a GPU's name."""
    how = {}
    for name in ("rank", "device"):
        value = namespace.variables.get(name, UNBOUND)
        names_gpu = name == "device" and _is_device(value) and re.fullmatch(r"cuda(:\d+)?", str(value))
        if names_gpu and isinstance(value, str):
            how[name] = "text"
        elif value is not UNBOUND and not names_gpu:
            how[name] = "notebook"
        namespace.set(f"@{name}", value if how.get(name) == "notebook" else UNBOUND)
    return how


def _is_device(value: Any) -> bool:
    return isinstance(value, str) or (type(value).__module__, type(value).__name__) == ("torch", "device")


def point_out(namespace: Namespace, read: Collection[object], layout: Layout, say: Callable[[str], None]) -> None:
    for name, pools in (("rank", {str(rank) for rank in range(layout.size)}), ("device", set(layout.devices))):
        value = namespace.get(f"@{name}")
        if name in read and value is not UNBOUND and {str(value)} != pools:
            say(
                f"this cell reads the notebook's own `{name}` ({value!r:.40}), which is the same on every rank. "
                f"For each rank's own, use nbddp.{name}(), or `del {name}` in a plain cell."
            )


def explain_placement(error: BaseException | None, models: Callable[[], list[str]]) -> None:
    """For a plain cell that has failed. `models` names those that a `%%ddp` cell has moved to the GPUs."""
    mixed = isinstance(error, RuntimeError) and _MIXED_DEVICES.search(str(error))
    if mixed and (names := models()):
        print(
            f"nbddp: the notebook's `{names[0]}` is on the CPU: a %%ddp cell moves only the ranks' copies. Call "
            f"{names[0]}.to(device) in a plain cell too, or leave this cell's inputs on the CPU.",
            file=sys.stderr,
            flush=True,
        )


def explain_absence(error: BaseException | None) -> None:
    """For a plain cell that has failed."""
    if isinstance(error, NameError) and error.name in PROVIDED:
        print(
            f"nbddp: `{error.name}` is each rank's own, and exists only in %%ddp cells, even if one assigned it. Add "
            f"%%ddp to this cell, or use nbddp.{error.name}(), which works everywhere.",
            file=sys.stderr,
            flush=True,
        )

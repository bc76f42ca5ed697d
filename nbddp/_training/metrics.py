"""`log` and `history`, in every process. Logging appends to a list; it never waits for a GPU or for another rank.

On a rank, the heartbeat's thread takes the points and sends them on. Elsewhere `log` itself adds them to `curves`.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from typing import Any

from nbddp import _host
from nbddp._errors import NbddpError

_MOST_WAITING = 1_000_000

#: What this process has logged and not yet passed on: a name, and a number or a `_Staged` slot.
_points: deque[tuple[str, Any]] = deque(maxlen=_MOST_WAITING)
_steps = 0
_taking = threading.Lock()
#: A collective is being aborted, so what the GPU works out from here on may be garbage.
_distrusted = False
#: In the notebook: the curves of the latest cell that logged anything.
curves: dict[str, Any] = {}
#: The next `log` outside a rank begins new curves. Set at the start of each cell.
fresh = False


class _Staged:
    """A value on its way from the GPU, by a copy that was queued and not waited for."""

    def __init__(self, tensor: Any) -> None:
        import torch

        self._host = torch.empty((), dtype=torch.float64, pin_memory=True)
        self._host.copy_(tensor.detach().reshape(()), non_blocking=True)
        self.arrived = torch.cuda.Event()
        self.arrived.record(torch.cuda.current_stream(tensor.device))

    def __float__(self) -> float:
        self.arrived.synchronize()
        return float(self._host)


def log(**metrics: Any) -> None:
    """Record numbers or one-element tensors, as in `log(loss=loss)`. The widget draws their means over the ranks."""
    global _steps, fresh
    points = [(name, _number(name, value)) for name, value in metrics.items()]
    if not _distrusted:
        _points.extend(points)
    _steps += 1
    if _host.current.device is None:
        if fresh:
            curves.clear()
        fresh = False
        _keep(wait=False)


def history() -> dict[str, list[float]]:
    """For each name, what the latest cell that called `log` recorded: the means over ranks, in order."""
    if _host.current.device is not None:
        raise NbddpError("history() has the means over all ranks, so call it in a plain cell after this one.")
    _keep(wait=True)
    return {name: list(values) for name, values in curves.items()}


def _keep(wait: bool) -> None:
    for name, values in take(wait).items():
        curves.setdefault(name, []).extend(values)


def _number(name: str, value: Any) -> Any:
    try:
        if type(value) is float:
            return value
        if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
            return _Staged(value) if value.is_cuda and value.numel() == 1 else float(value.item())
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise NbddpError(f"log({name}=...) takes one number, not {what}. Reduce it first, as with .mean().") from None


def steps() -> int:
    return _steps


def _arrived() -> int:
    """How many of the points the GPU has got past."""
    points = _points.copy()  # another thread may be logging
    for index, (_, value) in enumerate(points):
        if isinstance(value, _Staged) and not value.arrived.query():
            return index
    return len(points)


def distrust_gpu() -> None:
    """Drop what was logged in steps that the GPU has not made, and all that follows."""
    global _distrusted
    _distrusted = True
    with _taking:
        arrived = [_points.popleft() for _ in range(_arrived())]
        _points.clear()
        _points.extend((name, float(value)) for name, value in arrived)  # now, since the garbage may break CUDA


def trust_gpu() -> None:
    global _distrusted
    _distrusted = False


def take(wait: bool) -> dict[str, list[float]]:
    """Remove and return what has been logged; without `wait`, only as far as the GPU has got."""
    taken: dict[str, list[float]] = {}
    with _taking:
        for _ in range(len(_points) if wait else _arrived()):
            name, value = _points.popleft()
            taken.setdefault(name, []).append(float(value))
    return taken

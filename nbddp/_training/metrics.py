"""`log` and `history`, in every process. Logging appends to a list; it never waits for a GPU or for another rank.

On a rank, the heartbeat's thread takes the points and sends them on. Elsewhere `log` itself adds them to `curves`.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from nbddp import _host
from nbddp._errors import NbddpError

_MOST_WAITING = 1_000_000
#: The name whose value is the place of the others in its call. Beside a curve, the series `AXIS + name` has the
#: places of its values: NaN for one that had none, and nothing for any after the last that had one.
STEP, AXIS = "step", "@step of "


class _Entry(NamedTuple):
    """One call. It may hold copies from the GPU that were queued and not waited for, which `event` comes after."""

    numbers: dict[str, Any]
    event: Any = None
    then: Callable[[], object] | None = None


#: What this process has logged and not yet passed on.
_entries: deque[_Entry] = deque(maxlen=_MOST_WAITING)
_steps = 0
_taking = threading.Lock()
#: A collective is being aborted, so what the GPU works out from here on may be garbage.
_distrusted = False
#: In the notebook: the curves of the latest cell that logged anything.
curves: dict[str, Any] = {}
#: The next `log` outside a rank begins new curves. Set at the start of each cell.
fresh = False
#: In the notebook: given what plain cells log.
listeners: list[Callable[[Mapping[str, Sequence[float]]], None]] = []


def log(**metrics: Any) -> None:
    """Record numbers or one-element tensors, as in `log(loss=loss)`. The widget draws their means over the ranks.

    With `step=`, the others are drawn against that.
    """
    global _steps, fresh
    numbers = {name: _number(name, value) for name, value in metrics.items()}
    staged = [metrics[name].device for name, number in numbers.items() if type(number) is not float]
    for device in staged:
        if device != staged[0]:  # the one event says nothing of another GPU
            _event_on(device).synchronize()
    if not _distrusted:
        _entries.append(_Entry(numbers, _event_on(staged[0]) if staged else None))
    _steps += 1
    if _host.current.device is None:
        if fresh:
            curves.clear()
        fresh = False
        keep(wait=False)


def after_gpu(action: Callable[[], object], device: Any) -> None:
    """Have `take` call it, once `device` has done the work that is queued there now. None is for no GPU."""
    if not _distrusted or device is None:
        _entries.append(_Entry({}, device and _event_on(device), action))


def history() -> dict[str, list[float]]:
    """For each name, what the latest cell that called `log` recorded: the means over ranks, in order."""
    if _host.current.device is not None:
        raise NbddpError("history() has the means over all ranks, so call it in a plain cell after this one.")
    keep(wait=True)
    return {name: list(values) for name, values in curves.items()}


def keep(wait: bool) -> None:
    """Outside a rank: add what has been logged to `curves`."""
    taken = take(wait)
    for name, values in taken.items():
        if not name.startswith(AXIS):
            curves.setdefault(name, []).extend(values)
    for listener in listeners if taken else ():
        listener(taken)


def _number(name: str, value: Any) -> Any:
    """A float, or a tensor on the CPU that will hold it."""
    try:
        if type(value) is float:
            return value
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            if not (value.is_cuda and value.numel() == 1):
                return float(value.item())
            staged = torch.empty((), dtype=torch.float64, pin_memory=True)
            return staged.copy_(value.detach().reshape(()), non_blocking=True)
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise NbddpError(f"log({name}=...) takes one number, not {what}. Reduce it first, as with .mean().") from None


def _event_on(device: Any) -> Any:
    cuda = sys.modules["torch"].cuda
    event = cuda.Event()
    event.record(cuda.current_stream(device))
    return event


def steps() -> int:
    return _steps


def _arrived() -> int:
    """How many of the entries the GPU has got past."""
    entries = _entries.copy()  # another thread may be logging
    for index, entry in enumerate(entries):
        if entry.event is not None and not entry.event.query():
            return index
    return len(entries)


def distrust_gpu() -> None:
    """Drop what was logged in steps that the GPU has not made, and all that follows."""
    global _distrusted
    _distrusted = True
    with _taking:
        arrived = [_entries.popleft() for _ in range(_arrived())]
        _entries.clear()
        # Read now, since the garbage may break CUDA.
        _entries.extend(_Entry(_read(entry), None, entry.then) for entry in arrived)


def trust_gpu() -> None:
    global _distrusted
    _distrusted = False


def _read(entry: _Entry) -> dict[str, float]:
    if entry.event is not None:
        entry.event.synchronize()
    return {name: float(number) for name, number in entry.numbers.items()}


def take(wait: bool) -> dict[str, list[float]]:
    """Remove and return what has been logged, with its axes; without `wait`, only as far as the GPU has got."""
    taken: dict[str, list[float]] = {}
    with _taking:
        for _ in range(len(_entries) if wait else _arrived()):
            entry = _entries.popleft()
            numbers = _read(entry)
            for name, number in numbers.items():
                placed = STEP in numbers and name != STEP
                extend(taken, name, (number,), (numbers[STEP],) if placed else (), list)
            if entry.then:
                entry.then()
    return taken


def extend(
    series: MutableMapping[str, Any], name: str, values: Sequence[float], axis: Sequence[float], new: Callable[[], Any]
) -> None:
    """Add values to a curve, and keep its axis in line with it. `new` makes an empty series."""
    curve = series.setdefault(name, new())
    if axis:
        places = series.setdefault(AXIS + name, new())
        places.extend(itertools.repeat(math.nan, len(curve) - len(places)))
        places.extend(axis)
    curve.extend(values)


def steps_of(axis: Sequence[float], count: int, first: float) -> Iterator[float]:
    """The steps of `count` values. One that has none follows the one before, or is at `first`."""
    for index in range(count):
        step = axis[index] if index < len(axis) and math.isfinite(axis[index]) else first
        yield step
        first = step + 1

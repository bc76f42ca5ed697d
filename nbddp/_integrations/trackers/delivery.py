"""Makes the ranks' calls on the notebook's trackers, and forwards what `nbddp.log` recorded. Runs in the kernel.

A run's calls are made in order on one thread, so that a slow tracker holds up neither the output nor the stop button.
A call that fails costs only itself, and gives a notice.
"""

from __future__ import annotations

import functools
import queue
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from nbddp._integrations.trackers import TRACKERS, mlflow, proxies
from nbddp._protocol import messages as m
from nbddp._training import metrics

_MOST_WAITING = 1 << 30  # bytes
_MOST_NAMED = 3

_thread = ThreadPoolExecutor(1, "nbddp-trackers")
#: By tracker and name: the step of a value that has none, so that a second cell's curve follows the first one's.
_next_steps: Counter[tuple[str, str]] = Counter()


def _find(target: str, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """For one of the names in the setting `log_to`: the tracker, and its writer or run."""
    if target in TRACKERS:
        return TRACKERS[target], TRACKERS[target].current(variables)
    for tracker in TRACKERS.values():
        if tracker.owns(variables.get(target)):
            return tracker, variables[target]
    raise LookupError(f"that is neither {', '.join(TRACKERS)} nor a variable that holds a writer or a run")


class Courier:
    """For one run, or for one plain call of `nbddp.log`. Its methods are for one thread, which also calls `say`."""

    def __init__(self, say: Callable[[str], None], log_to: Sequence[str]) -> None:
        self._say = say
        self.log_to = list(log_to)
        self._targets: list[tuple[Any, Any]] | None = None
        self._last: Future[None] | None = None
        self._complaints: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._failed: set[str] = set()
        self._queued = self._made = 0  # bytes; each is written by one thread
        self._passed_on: set[str] = set()
        self._dropped: dict[str, int] = {}

    def hear(self, rank: int, message: m.Tracked) -> None:
        if message.counted:
            self._passed_on.update(message.names)
        else:
            self._dropped.update(dict.fromkeys(message.names, rank))
        if message.calls and self._queued - self._made > _MOST_WAITING:
            self._say("a tracker has fallen 1 GiB behind the ranks, so some of their calls were dropped. Log less.")
        elif message.calls:
            self._queued += sum(map(_size, message.calls))
            self._submit(functools.partial(self._make, message.calls))

    def forward(self, curves: Mapping[str, Sequence[float]]) -> None:
        """`curves` has the values that are new, with their axes."""
        for tracker, target in self._found() if curves else ():
            points = sorted(_points(curves, tracker.__name__ + proxies.token_of(target)), key=lambda point: point[0])
            self._submit(functools.partial(self._log, tracker, target, points))

    def finish(self, stopped: Callable[[], object] = lambda: False) -> None:
        """Wait until the trackers have it all, or until `stopped`; the rest then follows by itself."""
        while self._last and not wait([self._last], 0.05).done and not stopped():
            pass
        self._tell()
        if lost := sorted(self._dropped.keys() - self._passed_on):
            names = ", ".join(map(repr, lost[:_MOST_NAMED])) + (" and more" if len(lost) > _MOST_NAMED else "")
            self._say(
                f"rank {self._dropped[lost[0]]} logged {names} to a tracker of the notebook's, which takes only the "
                "first rank's calls. Collect the values with nbddp.gather, and log them there."
            )

    def _found(self) -> list[tuple[Any, Any]]:
        if self._targets is None:
            self._targets = []
            for target in self.log_to:
                try:
                    self._targets.append(_find(target, vars(sys.modules["__main__"])))
                except LookupError as error:
                    self._say(f"nbddp.log was not forwarded to {target!r}, as `DDPMagics.log_to` asks: {error}.")
        return self._targets

    def _submit(self, work: Callable[[], None]) -> None:
        self._last = _thread.submit(work)
        self._tell()

    def _tell(self) -> None:
        while not self._complaints.empty():
            self._say(self._complaints.get())

    # On the thread.

    def _make(self, calls: list[m.TrackerCall]) -> None:
        for call in calls:
            with self._attempting(call.what):
                function, args = proxies.loads(call)
                function(*args)
            self._made += _size(call)
        with self._attempting("mlflow.log_metric"):
            mlflow.flush()

    def _log(self, tracker: Any, target: Any, points: list[tuple[int, str, float]]) -> None:
        with self._attempting(f"Forwarding nbddp.log to {tracker.__name__.rpartition('.')[2]}"):
            tracker.log(target, points)

    @contextmanager
    def _attempting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker may raise anything, and the rank that called it has gone on
            if what not in self._failed:
                self._failed.add(what)
                cause = f"{type(error).__name__}: {error!s:.300}"
                self._complaints.put(f"{what} failed in the notebook, so the tracker lacks it ({cause}).")


def _size(call: m.TrackerCall) -> int:
    return len(call.data) + len(call.tensors)


def _points(curves: Mapping[str, Sequence[float]], target: str) -> Iterator[tuple[int, str, float]]:
    for name, values in curves.items():
        if name != metrics.STEP and not name.startswith("@"):
            steps = metrics.steps_of(curves.get(metrics.AXIS + name, ()), len(values), _next_steps[target, name])
            for step, value in zip(steps, values, strict=True):
                _next_steps[target, name] = round(step) + 1
                yield round(step), name, value

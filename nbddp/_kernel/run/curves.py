"""The means over ranks of what `nbddp.log` recorded: the nth value of a name on each rank makes its nth point."""

from __future__ import annotations

import itertools
import time
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

from nbddp._training.metrics import AXIS, extend

#: How long the other ranks get to log a name too, before its means are taken to be final without them.
_TO_JOIN = 10.0


class Curves:
    def __init__(self) -> None:
        #: By rank: its curves, and their axes.
        self._of_rank: dict[int, dict[str, array[float]]] = {}
        self._values: dict[str, dict[int, array[float]]] = {}
        self._first_heard: dict[str, float] = {}
        self._taken: Counter[str] = Counter()
        #: For drawing while the cell runs: as far as every rank that logs the name has got.
        self.so_far: dict[str, array[float]] = {}
        #: For the names that were logged with `step=`: the steps, as the rank that has got furthest gave them.
        self.axes: dict[str, array[float]] = {}

    def add(self, rank: int, metrics: Mapping[str, Sequence[float]]) -> None:
        own = self._of_rank.setdefault(rank, {})
        for name, values in metrics.items():
            if name.startswith(AXIS):
                continue
            extend(own, name, values, metrics.get(AXIS + name, ()), lambda: array("d"))
            self._values.setdefault(name, {})[rank] = own[name]
            self._first_heard.setdefault(name, time.monotonic())
            if len(own.get(AXIS + name, ())) > len(self.axes.get(name, ())):
                self.axes[name] = own[AXIS + name]

    def update(self) -> None:
        for name, by_rank in self._values.items():
            means = self.so_far.setdefault(name, array("d"))
            fresh = [values[len(means) :] for values in by_rank.values()]
            means.extend(sum(point) / len(point) for point in zip(*fresh, strict=False))

    def final(self) -> dict[str, list[float]]:
        """Where some ranks logged more than others, the last points are means over those."""
        return {name: _means(list(by_rank.values())) for name, by_rank in self._values.items()}

    def take_settled(self, ranks: int, over: bool = False) -> dict[str, Sequence[float]]:
        """The means that no rank will add to, with their axes. Each is given once."""
        settled: dict[str, Sequence[float]] = {}
        for name, by_rank in self._values.items():
            if not (over or len(by_rank) == ranks or time.monotonic() - self._first_heard[name] > _TO_JOIN):
                continue
            lengths = [len(values) for values in by_rank.values()]
            new = slice(self._taken[name], max(lengths) if over else min(lengths))
            if new.start < new.stop:
                settled[name] = _means([values[new] for values in by_rank.values()])
                settled[AXIS + name] = self.axes.get(name, ())[new]
                self._taken[name] = new.stop
        return settled


def _means(columns: list[array[float]]) -> list[float]:
    points = ([value for value in point if value is not None] for point in itertools.zip_longest(*columns))
    return [sum(point) / len(point) for point in points]

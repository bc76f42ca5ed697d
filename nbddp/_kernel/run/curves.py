"""The means over ranks of what `nbddp.log` recorded: the nth value of a name on each rank makes its nth point."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Mapping, Sequence


class Curves:
    def __init__(self) -> None:
        self._values: dict[str, dict[int, array[float]]] = {}
        #: For drawing while the cell runs: as far as every rank that logs the name has got.
        self.so_far: dict[str, array[float]] = {}

    def add(self, rank: int, metrics: Mapping[str, Sequence[float]]) -> None:
        for name, values in metrics.items():
            self._values.setdefault(name, {}).setdefault(rank, array("d")).extend(values)

    def update(self) -> None:
        for name, by_rank in self._values.items():
            means = self.so_far.setdefault(name, array("d"))
            fresh = [values[len(means) :] for values in by_rank.values()]
            means.extend(sum(point) / len(point) for point in zip(*fresh, strict=False))

    def final(self) -> dict[str, list[float]]:
        """Where some ranks logged more than others, the last points are means over those."""
        return {name: _means(list(by_rank.values())) for name, by_rank in self._values.items()}


def _means(columns: list[array[float]]) -> list[float]:
    points = ([value for value in point if value is not None] for point in itertools.zip_longest(*columns))
    return [sum(point) / len(point) for point in points]

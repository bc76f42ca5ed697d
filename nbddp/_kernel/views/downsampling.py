"""Reduces a growing series to a bounded outline, in the kernel. Each value is read once, and no spike is lost."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MOST_BUCKETS = 160
_CHUNK = 1 << 18
#: Sums are kept this much smaller, so that those of a diverging loss do not overflow.
_SHRINK = 2.0**-40


class Outline:
    """Equal buckets of consecutive values, each with the lowest, the highest and the mean of its finite ones."""

    def __init__(self, values: Sequence[float] = ()) -> None:
        self.length = 0
        self.first = self.last = math.nan
        self._width = 1
        self._low = np.full(MOST_BUCKETS, np.inf)
        self._high = np.full(MOST_BUCKETS, -np.inf)
        self._sum = np.zeros(MOST_BUCKETS)
        self._finite = np.zeros(MOST_BUCKETS)
        self.follow(values)

    def follow(self, values: Sequence[float]) -> None:
        """Take in what `values` has gained since the last call."""
        end = len(values)
        while end > self._width * MOST_BUCKETS:
            self._widen()
        for start in range(self.length, end, _CHUNK):
            self._add(np.asarray(values[start : min(start + _CHUNK, end)], dtype=np.float64))

    @property
    def not_finite(self) -> int:
        return self.length - int(self._finite.sum())

    def buckets(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The middle index, low, mean and high of each bucket. The last three are NaN where nothing is finite."""
        starts, sizes = self._spans()
        used = len(starts)
        finite = np.where(self._finite[:used] > 0, self._finite[:used], np.nan)
        low, high = (np.where(np.isnan(finite), np.nan, bound[:used]) for bound in (self._low, self._high))
        with np.errstate(over="ignore"):
            mean = np.clip(self._sum[:used] / finite / _SHRINK, low, high)
        return starts + (sizes - 1) / 2, low, mean, high

    def flaws(self) -> Floats:
        """The middle index of each bucket that holds NaN or infinity."""
        starts, sizes = self._spans()
        return (starts + (sizes - 1) / 2)[self._finite[: len(starts)] < sizes]

    def _spans(self) -> tuple[Floats, Floats]:
        starts = np.arange(0, self.length, self._width, dtype=np.float64)
        return starts, np.minimum(self.length - starts, self._width)

    def _widen(self) -> None:
        half = MOST_BUCKETS // 2
        for column, merge, empty in (
            (self._low, np.minimum, np.inf),
            (self._high, np.maximum, -np.inf),
            (self._sum, np.add, 0.0),
            (self._finite, np.add, 0.0),
        ):
            column[:half] = merge(column[0::2], column[1::2])
            column[half:] = empty
        self._width *= 2

    def _add(self, new: Floats) -> None:
        bucket, offset = divmod(self.length, self._width)
        starts = np.maximum(np.arange(-offset, len(new), self._width), 0)
        into = slice(bucket, bucket + len(starts))
        finite = np.isfinite(new)
        self._low[into] = np.minimum(self._low[into], np.minimum.reduceat(np.where(finite, new, np.inf), starts))
        self._high[into] = np.maximum(self._high[into], np.maximum.reduceat(np.where(finite, new, -np.inf), starts))
        self._sum[into] += np.add.reduceat(np.where(finite, new, 0.0) * _SHRINK, starts)
        self._finite[into] += np.add.reduceat(finite.astype(np.float64), starts)
        if not self.length:
            self.first = float(new[0])
        self.last = float(new[-1])
        self.length += len(new)

"""Notices a `collate_fn` that drops samples, after which a rank's weight in the batch is too high. Runs on ranks.

The ranks could only learn each other's true counts by talking at every step, which all other loaders would pay for.
"""

from __future__ import annotations

from typing import Any

from nbddp import _host
from nbddp._training import pytrees
from nbddp._training.batch_shares import Share


class DroppedSamples:
    """Watches one pass of a loader that has a `collate_fn` of its own."""

    def __init__(self) -> None:
        #: Whether the first dimension counts samples, and not time, channels or packed rows. None until that shows.
        self._rows_are_samples: bool | None = None
        self._short: Share | None = None  # the current batch, if it has fewer rows than this rank had samples
        self._trained_on_short = False

    def drew(self, share: Share, batch: Any) -> None:
        if batch is None:
            _host.current.notice(
                "a prepared loader's collate_fn returned None for one rank's part of a batch. If that rank skips the "
                "step, the others wait for it. Filter the dataset, or have it return another sample for a bad one."
            )
        elif self._rows_are_samples is not False and share.local:
            self._look(share, batch)

    def left(self) -> None:
        short, self._short = self._short, None
        if short and short.trained and not short.reweighed:
            self._trained_on_short = True
        if self._trained_on_short and self._rows_are_samples:
            self._rows_are_samples = False  # once is enough
            _host.current.notice(
                "a prepared loader's collate_fn drops samples, and the ranks are weighed as if it had kept them all. "
                "Use loss = nbddp.mean(loss, weight=len(y)), or filter the dataset."
            )

    def _look(self, share: Share, batch: Any) -> None:
        tensors = [tensor for tensor in pytrees.tensors_in(batch) if tensor.ndim and not tensor.is_nested]
        rows = {len(tensor) for tensor in tensors}
        if len(rows) != 1 or max(rows) > share.local:
            self._rows_are_samples = False
        elif share.local in rows:
            if share.local > 1:
                self._rows_are_samples = True
        elif not all(tensor.shape[1:2] == (share.local,) for tensor in tensors):  # time first, samples second
            self._short = share
            dimensions = {tensor.ndim for tensor in tensors}
            if 1 in dimensions and len(dimensions) > 1:  # inputs, and one label for each
                self._rows_are_samples = True

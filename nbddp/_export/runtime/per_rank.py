"""`nbddp.per_rank` in an exported script, where there is no pool to ask: values are collected as a cell ends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from nbddp._errors import NbddpError
from nbddp._export.runtime import shapes
from nbddp._export.runtime.group import Group
from nbddp._export.runtime.packing import Packing, definitions


class PerRank:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._group = namespace, group
        self._values: dict[str, list[Any]] = {}

    def __call__(self, name: str) -> list[Any]:
        if name not in self._values:
            raise NbddpError(
                f"per_rank({name!r}): not every rank has this variable, or it was not collected. "
                f"Bind it on every rank, and pass per_rank={name!r} to the `ddp_cell()` before."
            )
        return list(self._values[name])

    def collect(self, names: Iterable[str]) -> None:
        self._values = {}
        for name in names:
            common = set.intersection(*self._group.gather(definitions(self._namespace)))
            packing = Packing(self._namespace, torch.device("cpu"), {defined for defined, _ in common})
            value = self._namespace.get(name)
            while shapes.wrapped(value) is not None:
                value = shapes.wrapped(value)
            parcels = self._group.gather(packing.dumps(value) if name in self._namespace else b"")
            if all(parcels):
                self._values[name] = [packing.loads(parcel) for parcel in parcels]

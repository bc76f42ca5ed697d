"""The names that an exported script's `%%ddp` cells are given, in each of its processes. They never outlive a cell."""

from __future__ import annotations

from typing import Any

import torch

from nbddp import _host
from nbddp._export.runtime.group import Group


class Provided:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._device = namespace, group.device
        self._values = {"rank": group.rank, "local_rank": group.local_rank, "world_size": group.size}
        self._notebooks: dict[str, Any] = {}

    def give(self) -> None:
        """The notebook's own `rank` or CPU `device` wins. Any GPU that it names means this rank's."""
        given = self._values | {"device": self._device}
        own = self._notebooks = {name: self._namespace[name] for name in given if name in self._namespace}
        self._namespace.update(given | {name: own[name] for name in ("rank", "device") if name in own})
        device = own.get("device", self._device)
        if isinstance(device, str | torch.device) and str(device).startswith("cuda"):
            self._namespace["device"] = str(self._device) if isinstance(device, str) else self._device
        elif self._device.type != "cpu" and str(device) == "cpu":
            _host.current.notice("The notebook's own `device` is the CPU, and %%ddp cells use it rather than a GPU.")
        if self._device.type == "cuda":
            for name, value in self._namespace.items():
                if type(value) is torch.device and value.type == "cuda":
                    self._namespace[name] = self._device

    def take_back(self) -> None:
        for name in (*self._values, "device"):
            self._namespace.pop(name, None)
        self._namespace.update(self._notebooks)

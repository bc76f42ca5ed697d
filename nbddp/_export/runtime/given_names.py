"""The names that an exported script's `%%ddp` cells are given, in each of its processes. They never outlive a cell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nbddp import _host
from nbddp._export.runtime.group import Group
from nbddp._objects.table import PROVIDED, UNBOUND
from nbddp._rules.provided import whose


@contextlib.contextmanager
def provided(namespace: dict[str, Any], group: Group) -> Iterator[None]:
    notebooks = {name: namespace[name] for name in PROVIDED if name in namespace}
    for name, own in zip(PROVIDED, (group.rank, group.local_rank, group.size, group.device), strict=True):
        notebook = notebooks.get(name, UNBOUND)
        namespace[name] = {"pool": own, "text": str(own), "notebook": notebook}[whose(name, notebook)]
    if group.device.type == "cuda":
        if str(namespace["device"]) == "cpu":
            _host.current.notice("The notebook's own `device` is the CPU, and %%ddp cells use it rather than a GPU.")
        for name, value in namespace.items():  # any GPU that a variable names means this rank's
            if type(value) is torch.device and value.type == "cuda":
                namespace[name] = group.device
    yield
    for name in PROVIDED:
        namespace.pop(name, None)
    namespace.update(notebooks)

"""The guard against nn.DataParallel, on a rank. It speaks once for each wrapper that `prepare` does not take apart."""

from __future__ import annotations

import weakref

from torch import nn

from nbddp import _host
from nbddp._compat.pytorch import ddp_steps
from nbddp._compat.pytorch.autograd import uncompiled
from nbddp._training.guards import naming

_uncalled: dict[int, str] = {}  # the names of the wrappers made in this cell and not yet called, by id
_reported: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install() -> None:
    ddp_steps.observe_data_parallel(_made, _called)


def excuse(module: nn.Module) -> None:
    """`prepare` is taking the model out of this wrapper."""
    _uncalled.pop(id(module), None)


def end_cell() -> None:
    for name in _uncalled.values():
        _point_to_prepare(name)
    _uncalled.clear()
    _reported.clear()


def _made(wrapper: nn.Module) -> None:
    if naming.active("data_parallel"):
        _uncalled[id(wrapper)] = naming.describe_model("DataParallel model", wrapper)  # it may yet go to `prepare`


@uncompiled
def _called(wrapper: nn.Module) -> None:
    if wrapper not in _reported and naming.active("data_parallel"):
        _reported.add(wrapper)
        excuse(wrapper)
        _point_to_prepare(naming.describe_model("DataParallel model", wrapper))


def _point_to_prepare(name: str) -> None:
    _host.current.notice(
        f"{name} is on a rank, where nn.DataParallel competes for the other ranks' GPUs and averages nothing between "
        "ranks. Use nbddp.prepare(model) in its place."
    )

"""Makes training frameworks join the pool's group, where they would otherwise train each rank alone.

Runs on a rank. A framework is adapted when it is imported, and never imported for that. Each cell is to a framework
what a script under torchrun would be, and what an earlier cell made goes on working.
"""

from __future__ import annotations

from nbddp import _host
from nbddp._compat import patching
from nbddp._integrations import accelerate, lightning, prepared, trainers
from nbddp._integrations.fsdp import sharding

#: In this order: settings before the states that making them resets, and those before what is built on both.
_JOINERS = {**accelerate.JOINERS, **lightning.JOINERS}


def load() -> None:
    """What is the same for every rank, and so can be done before the fork."""
    lightning.install()
    sharding.install()


def install() -> None:
    accelerate.install()


def begin_cell() -> None:
    accelerate.begin_cell()
    sharding.begin_cell()
    for name, join in _JOINERS.items():
        for arrival in [arrival for arrival in trainers.arrivals if arrival[0] == name]:
            join(arrival[1])
            # By identity, and only now: if joining failed, the next cell must not find it set up for one process.
            trainers.arrivals[:] = [other for other in trainers.arrivals if other is not arrival]
    trainers.arrivals.clear()


def end_cell() -> None:
    sharding.end_cell()
    patching.restore_environment()
    if prepared.unprepared:
        names = ", ".join(f"`{name}`" for name in sorted(set(prepared.unprepared.values())))
        _host.current.notice(
            f"what Accelerate or Fabric had prepared in {names} went with the ranks that were replaced, so this cell "
            "had the plain objects, which are neither split nor synchronised. Prepare them again."
        )
        prepared.unprepared.clear()

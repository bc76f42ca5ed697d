"""Makes training frameworks join the pool's group, where they would otherwise train each rank alone.

Runs on a rank. A framework is adapted when it is imported, and never imported for that. Each cell is to a framework
what a script under torchrun would be, and what an earlier cell made goes on working.
"""

from __future__ import annotations

from nbddp import _host
from nbddp._state.kinds import engines, prepared
from nbddp._worker import for_accelerate, for_fsdp, for_lightning, patching

#: In this order: settings before the states that making them resets, and those before what is built on both.
_JOINERS = {**for_accelerate.JOINERS, **for_lightning.JOINERS}


def load() -> None:
    """What is the same for every rank, and so can be done before the fork."""
    for_lightning.install()
    for_fsdp.install()


def install() -> None:
    for_accelerate.install()


def begin_cell() -> None:
    for_accelerate.begin_cell()
    for_fsdp.begin_cell()
    for name, join in _JOINERS.items():
        for arrival in [arrival for arrival in engines.arrivals if arrival[0] == name]:
            join(arrival[1])
            # By identity, and only now: if joining failed, the next cell must not find it set up for one process.
            engines.arrivals[:] = [other for other in engines.arrivals if other is not arrival]
    engines.arrivals.clear()


def end_cell() -> None:
    for_fsdp.end_cell()
    patching.restore_environment()
    if prepared.unprepared:
        names = ", ".join(f"`{name}`" for name in sorted(set(prepared.unprepared.values())))
        _host.current.notice(
            f"what Accelerate or Fabric had prepared in {names} went with the ranks that were replaced, so this cell "
            "had the plain objects, which are neither split nor synchronised. Prepare them again."
        )
        prepared.unprepared.clear()

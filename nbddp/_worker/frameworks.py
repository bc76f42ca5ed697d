"""Makes training frameworks join the pool's group, where they would otherwise train each rank alone."""

from __future__ import annotations

import os
import sys

from nbddp._worker import accelerator


def install() -> None:
    if not accelerator.on_gpu():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def begin_cell() -> None:
    pass


def end_cell() -> None:
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)

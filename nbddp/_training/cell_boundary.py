"""Between two cells, on a rank or in an exported script: nothing of a loop or of a pass outlives its cell."""

from __future__ import annotations

from nbddp import _host
from nbddp._training import batch_shares, guards
from nbddp._training.checkpoints import folder
from nbddp._training.data import loader_seeds, prepared_loader
from nbddp._training.model import replica


def begin_cell() -> None:
    """Forget whatever ran since the last cell ended, such as a debugger's prompt."""
    end_cell()


def end_cell() -> None:
    """Give the last notices and clean up, however the cell ended."""
    loader_seeds.reset()  # first, since the random streams are about to be sent to the notebook
    folder.wait()
    _host.current.defer_stops(0)
    replica.rest_all()
    prepared_loader.forget_workers()
    batch_shares.reset()
    guards.end_cell()

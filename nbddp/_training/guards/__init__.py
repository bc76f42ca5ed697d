"""A rank's entry points to the guards, and to the clean-up that the helpers need between cells.

Guards only observe: they use no collective and change no result. Importing this module does not import torch.
"""

from __future__ import annotations

import functools
import sys

NAMES = ("set_epoch", "sampler_seed", "padding", "data_parallel", "same_batches", "diverged")


def install() -> None:
    """Put the guards into torch's classes. Call it once in each rank, after the fork."""
    from nbddp._training.guards import naming

    naming.claim()
    _patch()


def begin_cell() -> None:
    """Forget whatever ran since the last cell ended, such as a debugger's prompt."""
    end_cell()


def end_cell() -> None:
    """Give the last notices, and leave nothing of a loop or a pass behind, however the cell ended."""
    # The random streams first: they are about to be sent to the notebook. What was never imported has no state.
    for home, name in (
        ("data.loader_seeds", "reset"),
        ("model.replica", "rest_all"),
        ("data.prepared_loader", "forget_workers"),
        ("data.batch_shares", "reset"),
        ("guards.sampler_guards", "end_cell"),
        ("guards.model_guards", "end_cell"),
    ):
        if clean_up := getattr(sys.modules.get(f"nbddp._training.{home}"), name, None):
            clean_up()


@functools.cache
def _patch() -> None:
    from nbddp._training.guards import model_guards, sampler_guards

    sampler_guards.install()
    model_guards.install()

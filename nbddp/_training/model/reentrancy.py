"""Whether DDP's reducer can serve a prepared model that uses reentrant checkpoints. Runs on ranks.

Each such checkpoint runs a backward pass of its own. A parameter that two of them use, or one and the rest of the
model, gets its gradient in pieces, and the reducer averages the first piece only. The graph does not show which
parameters a checkpoint uses. So the first step is averaged at its end, and decides for the later ones on all ranks.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp._training import world


class Reentrancy:
    def __init__(self) -> None:
        #: While a step is watched: a mark of each parameter, for each time that it got a gradient.
        self.reached: list[int] | None = None
        self._in_pieces: bool | None = None  # not known until the first step is over
        self._reduced = False  # the watched step is the reducer's

    def suits_reducer(self, wrapper: DistributedDataParallel) -> bool:
        """After a forward pass that made some."""
        if wrapper.static_graph:  # the reducer then counts the pieces itself
            return True
        if self._in_pieces or wrapper.find_unused_parameters:  # it would take the checkpointed ones for unused
            return False
        self.reached, self._reduced = [], self._in_pieces is False
        return self._reduced

    def end_backward(self, wrapper: DistributedDataParallel) -> None:
        if not self.reached:
            return
        reached, self.reached = self.reached, None
        in_pieces = len(set(reached)) < len(reached)
        if not self._reduced:
            ranks = torch.tensor(int(in_pieces), device=world.device())
            dist.all_reduce(ranks, group=wrapper.process_group)
            self._in_pieces = bool(ranks)
        elif in_pieces:
            raise RuntimeError(
                "A layer of the prepared model is now used twice under checkpoints with use_reentrant=True, so the "
                "ranks averaged only a part of its gradient. Pass use_reentrant=False, or prepare the model with "
                "higher_order=True."
            )

"""What ranks tell the kernel of how a cell trained, so that its advice names the right cause; and the words for two
mistakes that show in many ways. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Container

from nbddp import _host

#: A prepared loader was iterated, so the ranks were given the same number of batches.
PREPARED_LOOP = "@prepared loop"
#: The ranks have trained a model through DDP, in this cell or an earlier one.
USES_DDP = "@uses DDP"
#: An optimizer stepped on a model that this cell had not run through DDP.
BYPASSED_DDP = "@bypassed DDP"

POINT_TO_MAP = "To train a model for each fold or setting, call nbddp.map(fn, items) from a plain cell."
OWN_LOSS = (
    "If a rank stops early, skips a step or saves its best checkpoint by its own loss, decide by nbddp.mean(loss) "
    "instead, which is the same on every rank."
)


def for_divergence(evidence: Container[str]) -> str:
    """In the kernel: the advice for a model whose replicas differ, from what the ranks offered in the cell."""
    if USES_DDP in evidence and BYPASSED_DDP not in evidence:
        return (
            "DDP averages only gradients, so the ranks must agree on all else: the learning rate, whether to step, "
            "which checkpoint is best. Decide those by nbddp.mean(loss), not by a rank's own loss."
        )
    return "Train through nbddp.prepare(model) or DDP(model), not the bare model or its .module."


def note(fact: str) -> None:
    _host.current.compare(fact, "")

"""The table of guards: checks that name a common mistake in a cell that runs on several ranks.

Guards only observe: they use no collective and change no result. The kernel reads the table too, so importing this
module does not import torch.

To add a guard, add a row. Its module asks `naming.active(name)` before it speaks, and has two functions: `install()`,
which subscribes to what it watches, and `end_cell()`, which gives its last notices and forgets the cell.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from nbddp._training.guards import naming

#: By the name that `disabled_guards` takes: the module here that checks it on each rank.
GUARDS = {
    "set_epoch": "sampler_guards",
    "sampler_seed": "sampler_guards",
    "padding": "sampler_guards",
    "data_parallel": "data_parallel",
    "same_batches": "ddp_guards",
    "hyperparameters": "hyperparameters",
    "same_file": "same_file",
    "diverged": None,  # the kernel checks it, since only the kernel has every rank's weights
}
NAMES = tuple(GUARDS)

_installed: list[ModuleType] = []


def install() -> None:
    """Call it in each rank, after the fork."""
    naming.claim()
    if _installed:
        return
    for name in dict.fromkeys(filter(None, GUARDS.values())):
        module = importlib.import_module(f"{__name__}.{name}")
        module.install()
        _installed.append(module)


def end_cell() -> None:
    for module in _installed:
        module.end_cell()

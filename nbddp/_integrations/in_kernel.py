"""Has the kernel load the table of frameworks as soon as it imports one that a plain cell needs accommodated.

Otherwise the table, which imports torch, waits for the first %%ddp cell.
"""

from __future__ import annotations

from nbddp._compat.import_hooks import when_imported
from nbddp._process_state import environment

_ACCOMMODATED = ("trl.trainer.base_trainer",)


def install() -> None:
    for module in _ACCOMMODATED:
        when_imported(module, lambda _: environment.load_frameworks())

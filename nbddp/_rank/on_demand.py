"""Asks the kernel, in the middle of a cell, for variables that the cell did not seem to read. Runs on a rank.

A name that the cell has bound or deleted is never asked for, so what arrives cannot overwrite the cell's own work.
"""

from __future__ import annotations

import logging
import queue
import sys
from collections.abc import Sequence
from typing import Any

from nbddp._compat.interpreter import UNPICKLERS
from nbddp._objects.origins import is_library_file
from nbddp._objects.patch import PatchError
from nbddp._objects.table import PROVIDED
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._rank.frontend.console import Console
from nbddp._rank.interrupts import Interrupts
from nbddp._rank.variable_sync import Variables

_log = logging.getLogger(__name__)


class OnDemand:
    def __init__(self, console: Console, variables: Variables, interrupts: Interrupts) -> None:
        self._console, self.variables, self._interrupts = console, variables, interrupts
        self.supplies: queue.SimpleQueue[tuple[m.Supply, list[File]]] = queue.SimpleQueue()

    def fetch(self, names: Sequence[str]) -> None:
        wanted = [name for name in names if name not in PROVIDED and self.variables.is_untouched(name)]
        if not wanted or not self._console.connected or self._console.state not in ("running", "breakpoint"):
            return
        with self._interrupts.forbidden():
            self._console.send(m.Need(self._console.cell, wanted))
            supply, files = self.supplies.get()
            try:
                self.variables.supply(supply.changes, files, wanted)
            except PatchError:
                _log.debug("variables that were asked for could not be rebuilt", exc_info=True)

    def main_getattr(self, name: str) -> Any:
        """`torch.load` looks the notebook's classes up in `__main__`, though the cell need not mention them."""
        caller = sys._getframe(1).f_code
        asks = caller.co_name in UNPICKLERS or not is_library_file(caller.co_filename)
        if asks and not name.startswith("__"):
            self.fetch([name])
        variables = self.variables.namespace.variables
        if name not in variables:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return variables[name]

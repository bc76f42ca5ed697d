"""Finds the variables that both a run and the notebook have changed. Runs in the kernel, and changes nothing."""

from __future__ import annotations

from collections.abc import Set

from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.scan import Scan
from nbddp._protocol.records import Key
from nbddp._rules.ledger import EVERY


def changed_in_place(side: NotebookSide, by_run: Set[Key], known: Set[Key]) -> dict[str, set[Key]]:
    """Each such variable, with all that it holds. `known` are changes of the notebook's that a scan would not find."""
    ledger, entries = side.ledger, side.table.entries
    below = {name: ledger.reach([name], EVERY, names=False) for name in ledger.names if not name.startswith("@")}
    of_run = {name: keys for name, keys in below.items() if not keys.isdisjoint(by_run)}
    looked_at = {key for keys in of_run.values() for key in keys if isinstance(key, int) and key in entries}
    scan = Scan(side.table, next(side.epochs), skip=side.behind, per_rank=ledger.per_rank, trial=True)
    scan.visit(looked_at, only=looked_at)
    changed = {key for key, now in scan.records.items() if entries[key].record and not now.same(entries[key].record)}
    changed |= known
    # `both = [model, notes]` is no reason to hold back the model, where the notebook has changed only the notes.
    changed.difference_update(*(keys for name, keys in below.items() if name not in of_run and name.isidentifier()))
    return {name: keys for name, keys in of_run.items() if not keys.isdisjoint(changed)}

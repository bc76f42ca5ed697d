"""Tells the user where the notebook's value of a variable is not every rank's. Runs in the kernel.

Each thing is said once, and again only after the variable has changed.
"""

from __future__ import annotations

from collections.abc import Collection, Set

from nbddp._protocol.records import Key
from nbddp._rules import agreement
from nbddp._rules.ledger import NOTEBOOK, Ledger
from nbddp._rules.writes import Say


class Notices:
    def __init__(self, ledger: Ledger, say: Say) -> None:
        self._ledger, self._say = ledger, say
        #: Looked at since they last changed, and named if they differed by rank.
        self._checked: set[str] = set()
        self._diverged: set[str] = set()
        #: Worked out from its rank or its size by a pool of one, in which nothing can differ by rank.
        self._made_alone: set[str] = set()

    def forget(self, names: Collection[str]) -> None:
        for told in (self._checked, self._diverged, self._made_alone):
            told.difference_update(names)

    def user_knows_of(self, name: str) -> None:
        self._checked.add(name)

    def note_changes(self, changed: Set[Key]) -> None:
        ledger = self._ledger
        if self._checked and not ledger.per_rank.isdisjoint(changed):
            self._checked = {n for n in self._checked if ledger.reach([n], NOTEBOOK, names=False).isdisjoint(changed)}

    def note_bound(self, names: Set[str], from_rank: Set[str]) -> None:
        """A cell has bound these, and in a pool of one, worked out some from its rank or the number of ranks."""
        self._made_alone = (self._made_alone - names) | from_rank

    def point_out_differences(self, names: Set[str]) -> None:
        for name in sorted((names & self._ledger.names) - self._checked):
            self._checked.add(name)
            if self._ledger.differs(name):
                self._say(
                    f"`{name}` differs by rank, and the notebook has rank 0's. nbddp.per_rank({name!r}) lists them "
                    "all; inside a %%ddp cell, nbddp.gather or nbddp.mean combines them."
                )

    def point_out_made_alone(self, names: Set[str]) -> None:
        size = self._ledger.size
        if size > 1:
            for name in sorted(self._made_alone & names):
                self._say(f"`{name}` was worked out for one rank, and all {size} now have that. Make it again.")

    def point_out_divergence(self, changed: Set[Key], names: Set[str], advice: str) -> None:
        """After a cell that reached `names`."""
        apart = agreement.diverged(self._ledger, changed, names)
        for name in apart:
            if name not in self._diverged:
                self._say(
                    f"the replicas of `{name}` have diverged: its parameters differ by rank, and the notebook has rank "
                    f"0's. {advice}"
                )
        self._diverged = (self._diverged - names).union(apart)

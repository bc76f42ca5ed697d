"""The exceptions that reach users, in any process. In IPython each shows its own report, without nbddp's frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class NbddpError(RuntimeError):
    """A request that nbddp refuses or cannot serve. The message names the cause and the cure."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class RankError(RuntimeError):
    """What a failed `%%ddp` cell, `launch` or `map` raises.

    `rank` is the rank of the root cause and `ranks` are all that failed alike. `type_name` names their exception
    (or a signal, `Deadlock` or `TimeoutError`), and `traceback` is the report as plain text.
    """

    __module__ = "nbddp"
    #: After `map`: the results in order, with None for each call that did not finish.
    results: list[Any] | None = None

    def __init__(
        self, message: str, ranks: Sequence[int] = (0,), type_name: str = "", traceback: str = "", shown: str = ""
    ) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.rank = self.ranks[0]
        self.type_name = type_name
        self.traceback = traceback
        self._shown = shown or traceback or message

    def _render_traceback_(self) -> list[str]:
        return self._shown.split("\n")


def take_report(error: RankError) -> str:
    """The report in colour, to print ahead of time. IPython will then show only its headline."""
    report, error._shown = error._shown, f"\x1b[31mRankError\x1b[0m: {error}"
    return report

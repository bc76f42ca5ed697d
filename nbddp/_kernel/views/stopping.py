"""Answers the stop button at once, and says what a cell that is being ended still waits for."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.views.outlet import Outlet

#: Before this, the cell's end is itself the answer.
_NOTICE_AFTER = 4.0
#: A rank that has only woken up to end is at work too, but for less than this.
_LEAST_WORK = 2.0
_COST = "ends the ranks at once, and loses what this cell has done on them"


class Stopping:
    """Its line takes an output slot of its own, so that it shows without a dashboard too, and is wiped at the end."""

    def __init__(self, outlet: Outlet, say: Callable[[str], None]) -> None:
        self._outlet, self._say = outlet, say
        self._slot = ""
        self._shown = self._said = False
        self._seconds = self._worked = 0.0

    def update(self, pressed: bool, working: Mapping[int, str], seconds: float) -> None:
        by_work: dict[str, list[int]] = {}
        for rank, work in working.items():
            by_work.setdefault(work, []).append(rank)
        awaited = "; ".join(f"{name_ranks(ranks)}: {work}" for work, ranks in by_work.items())
        how = f"Pressing stop {'again' if pressed else 'twice'} {_COST}."
        if pressed and not self._shown:
            self._show(f"Stopping, and keeping the finished work. {how}")
        self._worked += seconds - self._seconds if awaited else 0
        self._seconds = seconds
        if awaited and seconds >= _NOTICE_AFTER and self._worked >= _LEAST_WORK and not self._said:
            self._said = True
            self._say(f"to keep the finished work, the cell waits for {awaited}. {how}")

    def close(self) -> None:
        if self._slot:
            self._outlet.publish({"text/plain": ""}, {}, self._slot, update=True, keep=False)

    def _show(self, text: str) -> None:
        self._shown = True
        if self._outlet.shell:
            self._slot = uuid.uuid4().hex
            self._outlet.publish({"text/plain": text}, {}, self._slot, keep=False)
        else:
            print(text, flush=True)

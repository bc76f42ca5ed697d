"""Finds the straggler: the rank that the others wait for. Pure, in the kernel; the caller supplies the time.

Ranks in lock-step all run at the slowest one's rate, so the sign to go by is who waits in collectives and who does
not. Rates and progress decide only between ranks that do not wait for each other.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.run.progress import Row

#: Seconds of evidence before anyone is marked, and over which old evidence fades.
_SETTLING, _MEMORY = 1.0, 6.0
#: The least gap, as a share of time, that marks a rank. A mark stays down to a part of it, so as not to flicker.
_MARK, _KEEP = 0.2, 0.6
#: Shares come from about five samples a second. After t seconds, chance alone can part two ranks by this / sqrt(t).
_CHANCE = 1.15
_ENDED = ("returning", "done")
_COMPARABLE = ("running", "waiting", *_ENDED)


@dataclass(frozen=True)
class Verdict:
    ranks: frozenset[int] = frozenset()
    #: The share of their time that the other ranks lose.
    lost: float = 0.0

    def sentence(self, *, past: bool = False) -> str:
        if not self.ranks:
            return ""
        one = len(self.ranks) == 1
        verb = ("was" if one else "were") if past else ("is" if one else "are")
        return (
            f"{name_ranks(self.ranks).capitalize()} {verb} the slowest: the others "
            f"{'lost' if past else 'lose'} about {self.lost:.0%} of their time to {'it' if one else 'them'}."
        )


class Pace:
    def __init__(self) -> None:
        #: Who holds the others up at present.
        self.now = Verdict()
        self._recent: dict[int, float] = {}
        self._total: dict[int, float] = {}
        self._watched = 0.0
        self._last: float | None = None

    def observe(self, rows: Collection[Row], time: float) -> None:
        # A rank that starts up, fails or sits at a prompt keeps the others waiting, but it is not slow.
        if len(rows) < 2 or any(row.state not in _COMPARABLE for row in rows):
            self.now, self._last = Verdict(), None
            return
        step = 0.0 if self._last is None else time - self._last
        self._last = time
        if step <= 0:
            return
        self._watched += step
        weight = min(step / min(self._watched, _MEMORY), 1.0)
        for rank, share in _slack(rows).items():
            before = self._recent.get(rank, share)
            self._recent[rank] = before + weight * (share - before)
            self._total[rank] = self._total.get(rank, 0.0) + share * step
        if self._watched >= _SETTLING:
            self.now = _judge(self._recent, _enough(min(self._watched, 2 * _MEMORY)) * (_KEEP if self.now.ranks else 1))

    def overall(self) -> Verdict:
        """Who held the others up over the whole cell."""
        if self._watched < _SETTLING:
            return Verdict()
        return _judge({rank: total / self._watched for rank, total in self._total.items()}, _enough(self._watched))


def _enough(seconds: float) -> float:
    return max(_MARK, _CHANCE / math.sqrt(seconds))


def _slack(rows: Collection[Row]) -> dict[int, float]:
    """For each rank, the share of its time that it could spare without the cell taking longer."""
    active = {row.rank: row.status for row in rows if row.state not in _ENDED and row.status}
    slack = {row.rank: float(row.state in _ENDED) for row in rows}
    slack.update({rank: status.waiting_share for rank, status in active.items()})
    # A bar over epochs on one rank and logged steps on another count different things.
    if len(active) < 2 or len({bool(row.bar) for row in rows if row.rank in active}) > 1:
        return slack
    if max(status.waiting_share for status in active.values()) < _MARK:
        speeds = {rank: status.rate or 0.0 for rank, status in active.items()}
        if not all(status.rate for status in active.values()):
            speeds = {rank: status.progress or 0.0 for rank, status in active.items()}
        if (slowest := min(speeds.values())) > 0:
            slack.update({rank: 1 - slowest / speed for rank, speed in speeds.items()})
    return slack


def _judge(slack: Mapping[int, float], enough: float) -> Verdict:
    """The ranks below the widest gap in slack, if it is wide enough and they are at most half of all."""
    order = sorted(slack, key=slack.__getitem__)
    gaps = [slack[b] - slack[a] for a, b in itertools.pairwise(order[: len(order) // 2 + 1])]
    if not gaps:
        return Verdict()
    cut = gaps.index(max(gaps)) + 1
    lost = statistics.median(slack[rank] for rank in order[cut:]) - slack[order[cut - 1]]
    # Among many ranks some wait a little less than the rest by chance; a straggler stands apart.
    return Verdict(frozenset(order[:cut]), lost) if lost >= enough and max(gaps) >= enough / 2 else Verdict()

"""Decides, from the ranks' own reports, whether a cell can never end. A pure function of those reports.

A cell is deadlocked only if *every* rank has ended or is blocked in communication that can never complete. While one
rank computes, sleeps or sits at a prompt, there is no verdict, however long the others wait.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from nbddp._protocol.messages import Calls, Status, Wait

Cause = Literal["ended", "left out", "mismatch", "cycle", "stalled"]


@dataclass(frozen=True)
class Deadlock:
    cause: Cause
    #: For each blocked rank, what it waits in and the ranks that it waits for.
    waits: tuple[tuple[int, Wait, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Mismatch:
    """A collective that NCCL let through although the ranks disagreed on it."""

    #: Each rank's call; empty if it made none.
    calls: dict[int, str]
    #: The ranks whose GPUs went on with its result.
    spoilt: frozenset[int]


def mismatch_in(reports: Mapping[int, Mapping[str, Calls]], complete: bool) -> Mismatch | None:
    """The first in a cell's calls, by rank and group. Only in a `complete` cell must all have made as many."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, Calls]] = {}
    for rank, own in reports.items():
        for name, calls in own.items():
            groups.setdefault((name, calls.members), {})[rank] = calls
    for by_rank in groups.values():
        for number in sorted({number for calls in by_rank.values() for number in calls.latest}):
            made = {rank: calls.latest[number] for rank, calls in by_rank.items() if number in calls.latest}
            made |= {rank: "" for rank, calls in by_rank.items() if complete and calls.count < number}
            passed = {r for r, call in made.items() if call and number < (by_rank[r].aborted_from or number + 1)}
            if passed and len(set(made.values())) > 1:
                return Mismatch(made, frozenset(rank for rank in passed if made[rank] != "barrier"))
    return None


def missing(rank: int, wait: Wait, statuses: Mapping[int, Status]) -> tuple[int, ...]:
    """The ranks that have not done their part of what `rank` waits in."""
    others = [member for member in wait.peers or wait.members if member != rank]
    absent = [other for other in others if not _has_joined(rank, wait, statuses.get(other))]
    anyone_will_do = wait.operation == "recv" and not wait.peers
    return () if anyone_will_do and len(absent) < len(others) else tuple(absent)


def _has_joined(rank: int, wait: Wait, other: Status | None) -> bool:
    if other is None:
        return False
    if wait.sequence:
        return max(other.issued.get(wait.group, ()), default=0) >= wait.sequence
    theirs = other.wait
    if theirs is None or theirs.sequence:
        return False
    if wait.operation in ("send", "recv"):
        opposite = {wait.operation, theirs.operation} == {"send", "recv"} and rank in (theirs.peers or (rank,))
        return opposite or (not wait.idle and "asynchronous" in (wait.detail, theirs.detail))
    return theirs.group == wait.group and theirs.operation not in ("send", "recv")


def _mismatched(wait: Wait, statuses: Mapping[int, Status]) -> tuple[int, ...]:
    """The ranks that made another kind of call where this one made `wait`."""
    kinds = {
        rank: statuses[rank].issued.get(wait.group, {}).get(wait.sequence) for rank in wait.members if rank in statuses
    }
    return tuple(rank for rank, kind in kinds.items() if kind not in (None, wait.call or wait.operation))


def diagnose(statuses: Mapping[int, Status], running: Collection[int], left_out: Collection[int]) -> Deadlock | None:
    """`statuses` must be fresh for the ranks in `running`. Every other rank has ended, or is not in this cell."""
    waits = {rank: status.wait for rank in sorted(running) if (status := statuses.get(rank)) and status.wait}
    if not waits or len(waits) < len(running):
        return None
    absent = {rank: missing(rank, wait, statuses) for rank, wait in waits.items()}
    at_odds = {rank: _mismatched(wait, statuses) for rank, wait in waits.items()}
    awaited = {other for others in absent.values() for other in others}
    cause: Cause
    if any(at_odds.values()):
        cause = "mismatch"
    elif all(absent.values()):
        cause = "ended" if awaited - waits.keys() else "cycle"
        if awaited.intersection(left_out):
            cause = "left out"
    elif all(wait.idle for wait in waits.values()):
        cause = "stalled"  # everyone is there, yet nothing flows
    else:
        return None
    return Deadlock(cause, tuple((rank, wait, at_odds[rank] or absent[rank]) for rank, wait in waits.items()))

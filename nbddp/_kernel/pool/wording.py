"""Ranks, and how they ended, in words. Pure; runs in the kernel."""

from __future__ import annotations

import signal
from collections.abc import Iterable

from nbddp._protocol.messages import Exited


def spans(ranks: Iterable[int]) -> str:
    """Ranks in the form that `--show` takes: "0,2-5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as prose: "rank 1", "rank 0 and rank 1", "ranks 0,2-5"."""
    ordered = sorted(ranks)
    return " and ".join(f"rank {rank}" for rank in ordered) if len(ordered) <= 2 else f"ranks {spans(ordered)}"


def how_it_ended(exited: Exited) -> str:
    if exited.code >= 0:
        return f"exited with code {exited.code}"
    if exited.out_of_memory:
        return "was killed by the kernel's OOM killer, because the machine ran out of memory (SIGKILL)"
    return f"was killed by {signal_name(-exited.code)}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

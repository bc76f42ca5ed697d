"""The text of `%ddp status` and `%ddp log`. It only reads, and cuts a line that would flood the page."""

from __future__ import annotations

from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.variables import Variables
from nbddp._protocol import messages as m
from nbddp._resources import in_words


def headline(pool: Pool) -> str:
    layout = pool.layout
    if layout is None:
        return "No pool is running. The next %%ddp cell starts one."
    nodes = f" on each of {layout.nodes} nodes" if layout.nodes > 1 else ""
    devices = ", ".join(dict.fromkeys(layout.devices))
    return f"{layout.size} rank{'s' * (layout.size > 1)} running ({devices}{nodes}), backend {layout.backend}"


def describe(pool: Pool, variables: Variables) -> str:
    lines, doing = [headline(pool)], "in a background run" if pool.busy else "idle"
    for rank in pool.ranks:
        assert pool.layout is not None
        state = (
            f"on {pool.node_of(rank).name}, pid {pool.pids[rank]}, {doing}" if rank in pool.alive else "to be replaced"
        )
        lines.append(f"  rank {rank}  {pool.layout.device_of(rank)}  {state}")
    for title, names in (("Differ by rank", variables.differing()), ("Left on the ranks", variables.left_on_ranks())):
        if users := [name for name in names if not name.startswith("@")]:
            lines.append(f"{title}: {', '.join(users)}")
    return "\n".join(lines)


def log(entry: m.LogText) -> str:
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in entry.text.split("\n"))
    text = "\n".join(line if len(line) < 10_000 else f"{line[:8000]} [...] {line[-2000:]}" for line in lines)
    note = f"[{in_words(entry.left_out)} more is not shown; the log is {entry.path}]\n" if entry.left_out else ""
    return text.rstrip("\n") + "\n" + note

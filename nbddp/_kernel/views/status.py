"""The text of `%ddp status` and `%ddp log`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbddp._protocol import messages as m
from nbddp._resources import in_words

if TYPE_CHECKING:
    from nbddp._kernel.session import Session


def headline(session: Session) -> str:
    layout = session.pool.layout
    if layout is None:
        return "No pool is running. The next %%ddp cell starts one."
    nodes = f" on each of {layout.nodes} nodes" if layout.nodes > 1 else ""
    devices = ", ".join(dict.fromkeys(layout.devices))
    return f"{layout.size} rank{'s' * (layout.size > 1)} running ({devices}{nodes}), backend {layout.backend}"


def describe(session: Session) -> str:
    pool, ledger = session.pool, session.shared.ledger
    lines = [headline(session)]
    for rank in pool.ranks if pool.layout else ():
        state = f"on {pool.node_of(rank).name}, pid {pool.pids[rank]}, idle" if rank in pool.alive else "to be replaced"
        lines.append(f"  rank {rank}  {pool.layout.device_of(rank)}  {state}")  # type: ignore[union-attr]
    for title, names in (
        ("Differ by rank", [name for name in sorted(ledger.names) if ledger.differs(name)]),
        ("Left on the ranks", ledger.names_reaching(session.shared.behind) if session.shared.behind else []),
    ):
        if names := [name for name in names if not name.startswith("@")]:
            lines.append(f"{title}: {', '.join(names)}")
    return "\n".join(lines)


def log(entry: m.LogText) -> str:
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in entry.text.split("\n"))
    text = "\n".join(line if len(line) < 10_000 else f"{line[:8000]} [...] {line[-2000:]}" for line in lines)
    note = f"[{in_words(entry.left_out)} more is not shown; the log is {entry.path}]\n" if entry.left_out else ""
    return text.rstrip("\n") + "\n" + note

"""What stays of the dashboard when its cell has ended, as static HTML and as text. Runs in the kernel.

GitHub and untrusted notebooks remove styles, so the HTML is a real table that reads well without them. Neither form
repeats the ranks' output, and the text has no source lines either.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import resources

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.run.progress import Board, Row
from nbddp._kernel.views import formatting
from nbddp._kernel.views.dashboard import rank_table
from nbddp._kernel.views.dashboard.map_items import label
from nbddp._kernel.views.dashboard.metric_cards import Metrics
from nbddp._kernel.views.dashboard.stragglers import Verdict
from nbddp._kernel.views.formatting import escaped, plain
from nbddp._resources import in_words

_MOST_UNFOLDED = 8


@functools.cache
def stylesheet(name: str) -> str:
    source = resources.files("nbddp._kernel.views.dashboard").joinpath(name).read_text(encoding="utf-8")
    rules = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    return f"<style>{' '.join(rules.split())}</style>"


def html(board: Board, slow: Verdict, metrics: Metrics) -> str:
    curves = metrics.html()
    eventful = curves or slow.ranks or board.outcome != "done"
    unfolded = " open" if eventful and len(board.rows) <= _MOST_UNFOLDED else ""
    return (
        f'<div class="nbddp">{stylesheet("summary.css")}<details{unfolded}>'
        f"<summary>{rank_table.title(board, formatting.pool(board))}</summary>{_table(board, slow)}</details>"
        f"{rank_table.remark(slow.sentence(past=True))}{curves}</div>"
    )


def ending(lines: Sequence[str]) -> str:
    shown = "\n".join(escaped(re.sub(r"\x1b\[[0-9;]*m", "", line), 400) for line in lines[-80:])
    return f'<pre style="white-space:pre-wrap;line-height:1.3">{shown}</pre>' if lines else ""


def text(board: Board, slow: Verdict, metrics: Metrics) -> str:
    """Also the plain form of a cell that is still running."""
    running = board.outcome == "running"
    lines = [plain(" · ".join(filter(None, [formatting.outcome(board), formatting.pool(board)])))]
    ranks_by_state = defaultdict(list)
    for row in board.rows.values():
        ranks_by_state[formatting.state(row)].append(row.rank)
    if set(ranks_by_state) - {board.outcome}:
        lines.append("; ".join(f"{name_ranks(ranks)} {plain(state)}" for state, ranks in ranks_by_state.items()))
    if board.items and running:
        lines.append("; ".join(f"rank {r}: {label(board.items, place)}" for r, place in board.items.running.items()))
    lines += [plain(board.remark, 400) if running else "", slow.sentence(past=not running), *metrics.lines()]
    return "\n  ".join(filter(None, lines))


def _table(board: Board, slow: Verdict) -> str:
    several_nodes = len({row.node for row in board.rows.values()}) > 1
    columns: dict[str, Callable[[Row], str]] = {
        "Rank": lambda row: str(row.rank),
        # A lone machine's name says nothing, and notebooks get published.
        "Node": lambda row: escaped(row.node, 40) if several_nodes else "",
        "Device": lambda row: escaped(row.device, 20),
        "State": lambda row: rank_table.state(row) + (f" {rank_table.STRAGGLER}" if row.rank in slow.ranks else ""),
        "Time": lambda row: formatting.duration(board.elapsed(row)),
        "Rate": lambda row: formatting.speed(row.status.rate if row.status else None),
        "RAM": lambda row: in_words(row.status.memory) if row.status and row.status.memory else "",
        "GPU memory": lambda row: in_words(row.status.gpu_memory) if row.status and row.status.gpu_memory else "",
        "Last seen at": lambda row: "" if row.state == "done" else rank_table.place(row),
    }
    cells = {name: [cell(row) for row in board.rows.values()] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    head = "".join(f"<th>{name}</th>" for name in cells)
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in zip(*cells.values(), strict=True))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

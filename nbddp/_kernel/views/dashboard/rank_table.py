"""The live table of ranks as HTML, in the kernel. Pure functions of the board.

A front end replaces a widget's whole content at each change, which would close an open row and swallow clicks. So the
table is three layers that `live.css` interleaves by their `order`: `switches` (one checkbox over each row, never
replaced), `rows`, and `outputs` (shown where the checkbox is ticked). Opening a row needs no word from the kernel.
"""

from __future__ import annotations

import re
from collections import Counter

from nbddp._kernel.run.progress import Board, Row
from nbddp._kernel.views import formatting
from nbddp._kernel.views.dashboard import map_items
from nbddp._kernel.views.dashboard.stragglers import Verdict
from nbddp._kernel.views.formatting import GLYPHS, escaped
from nbddp._resources import in_words

#: Beyond this many ranks the table scrolls, under a map of all ranks and copies of the rows that need attention.
_ROWS_IN_VIEW = 12
_MOST_PINNED = 3
_MOSTLY = 0.7
_OUTPUT_BYTES = 64_000
_COUNT = re.compile(r"\| *([\d.]+\w?/[\d.]+\w?)")
_PLACE = re.compile(r"(\S+:\d+)\s+(.*)", re.DOTALL)
STRAGGLER = '<span class="nbddp-tag">▲ straggler</span>'


def frame(board: Board, slow: Verdict, curves: str) -> str:
    """What is above the table and what is below it. They share a widget, since each one costs messages."""
    facts = formatting.pool(board)
    many = len(board.rows) > _ROWS_IN_VIEW
    if many:
        states: Counter[str] = Counter(row.state for row in board.rows.values())
        facts += " · " + ", ".join(f"{states[state]} {state}" for state in GLYPHS if state in states)
    parts = [f"<div>{title(board, facts)}</div>"]
    if items := board.items:
        parts[0] = f"<div>{title(board, facts)} {_meter(len(items.done | items.failed) / len(items.values))}</div>"
    if board.transfer:
        what, done, total = board.transfer
        parts.append(f"<div>{escaped(what)} {_meter(done / max(total, 1))} {in_words(done)} of {in_words(total)}</div>")
    if many:
        chips = (
            f'<span class="is-{"behind" if rank in slow.ranks else row.state}">'
            f"{'▲' if rank in slow.ranks else GLYPHS[row.state]}{rank}</span>"
            for rank, row in board.rows.items()
        )
        parts.append(f'<div class="nbddp-map">{"".join(chips)}</div>')
    # Below, a remark that comes and goes does not move the rows from under the pointer.
    return f'<div>{"".join(parts)}</div><div style="order:1">{remark(board.remark or slow.sentence())}{curves}</div>'


def title(board: Board, facts: str) -> str:
    return (
        f'<span class="is-{board.outcome}">{GLYPHS[board.outcome]}</span> <strong>{formatting.outcome(board)}</strong> '
        f'<span class="nbddp-dim">{"· " if facts else ""}{escaped(facts)}</span>'
    )


def remark(text: str) -> str:
    return f'<div class="nbddp-remark">{escaped(text, 400)}</div>' if text else ""


def switches(board: Board) -> str:
    rules = ",".join(f".nbddp-ranks:has(.s{rank}:checked) .o{rank}" for rank in board.rows)
    boxes = "".join(
        f'<input type="checkbox" class="s{rank}" style="order:{3 * rank}" aria-label="Recent output of rank {rank}">'
        for rank in board.rows
    )
    return f"<style>{rules}{{display:block}}</style>{boxes}" if boxes else ""


def rows(board: Board, slow: Verdict) -> str:
    if not board.rows:
        return ""
    every = board.rows.values()
    columns = {
        "Rank": "4em",
        "Node": f"{min(max(len(row.node) for row in every), 14) + 1}ch",
        "Device": "4em",
        "State": "minmax(6em,13.5em)",
        "Line": "minmax(8em,1fr)",
        "Progress": "10.5em",
        "Rate": "5.2em",
        "Waits": "3em",
        "CPU": "3.2em",
        "RAM": "4.6em",
        "GPU": "3em",
        "GPU memory": "8em",
    }
    if not any(row.device.startswith("cuda") for row in every):
        del columns["GPU"], columns["GPU memory"]
    columns["Node"] = f"max(3em,{columns['Node']})"
    drawn = {row.rank: _cells(row, row.rank in slow.ranks)[: len(columns)] for row in every}
    if items := board.items:
        for rank, item in items.running.items():
            now = board.rows[rank].state
            drawn[rank][3] = f'<span class="is-{now}">{GLYPHS[now]}</span> {escaped(map_items.label(items, item))}'

    def line(rank: int) -> str:
        marks = " is-marked" if rank in slow.ranks else ""
        return f'<div class="nbddp-row{marks}" style="order:{3 * rank + 1}"><p>{"<p>".join(drawn[rank])}</div>'

    urgent = [row.rank for row in every if row.rank in slow.ranks or row.state in ("failed", "breakpoint", "input")]
    pinned = "".join(map(line, urgent[:_MOST_PINNED])) if len(every) > _ROWS_IN_VIEW else ""
    body = "".join(map(line, drawn))
    fewer = {name: width for name, width in columns.items() if name not in ("Node", "Device", "CPU", "RAM")}
    fewer |= {"State": "minmax(6em,1fr)", "Line": "minmax(8em,1.6fr)"}  # `live.css` hides the same
    widths = f"--columns:{' '.join(columns.values())};--fewer:{' '.join(fewer.values())}"
    return (
        f'<div class="nbddp-layer" style="{widths}"><div class="nbddp-pinned">'
        f'<div class="nbddp-row nbddp-dim"><p>{"<p>".join(columns)}</div>{pinned}</div>{body}</div>'
    )


def outputs(board: Board) -> str:
    allowance = _OUTPUT_BYTES // max(len(board.rows), 1)
    panes = []
    for row in board.rows.values():
        lines: list[str] = []
        left = allowance
        for text in reversed(row.recent):
            line = escaped(text, min(200, max(allowance // 6, 20)))
            left -= len(line.encode())
            if left < 0 and lines:
                break
            lines.append(line)
        shown = "\n".join(reversed(lines)) if lines else '<span class="nbddp-dim">No output yet.</span>'
        panes.append(f'<div class="nbddp-output o{row.rank}" style="order:{3 * row.rank + 2}">{shown}</div>')
    return "".join(panes)


def state(row: Row) -> str:
    # A rank is "waiting" only in one long collective. Many short ones add up to the same.
    if row.state == "running" and row.status and row.status.waiting_share >= _MOSTLY:
        return f"{GLYPHS['waiting']} mostly waiting"
    return f'<span class="is-{row.state}">{GLYPHS[row.state]}</span> {escaped(formatting.state(row), 60)}'


def place(row: Row) -> str:
    if match := _PLACE.fullmatch(row.line):
        return f'<span class="nbddp-dim">{escaped(match[1], 40)}</span> <code>{escaped(match[2], 100)}</code>'
    return f"<code>{escaped(row.line, 100)}</code>" if row.line else ""


def _cells(row: Row, behind: bool) -> list[str]:
    cells = [str(row.rank), escaped(row.node, 40), escaped(row.device, 20), state(row), place(row), _progress(row)]
    if behind:
        cells[3] = f'<span class="nbddp-marked"><span>{cells[3]}</span> {STRAGGLER}</span>'
    if not (status := row.status):
        return cells
    busy = row.ended is None
    gpu_memory = "" if status.gpu_memory is None else in_words(status.gpu_memory)
    if status.gpu_memory is not None and status.gpu_capacity:
        gpu_memory = f"{status.gpu_memory / 2**30:.1f} / {status.gpu_capacity / 2**30:.0f} GiB"
    return [
        *cells,
        formatting.speed(status.rate),
        f"{status.waiting_share:.0%}" if busy else "",
        f"{status.cpu:.0f}%" if busy and status.cpu is not None else "",
        "" if status.memory is None else in_words(status.memory),
        f"{status.gpu_load:.0f}%" if busy and status.gpu_load is not None else "",
        gpu_memory,
    ]


def _progress(row: Row) -> str:
    share = row.status.progress if row.status else None
    if share is None:
        return escaped(row.bar, 40)
    count = _COUNT.search(row.bar[:400])  # the first is the outermost bar's, as `share` is
    return f"{_meter(share)} {count[1] if count and len(count[1]) < 10 else f'{share:.0%}'}"


def _meter(share: float) -> str:
    return f'<span class="nbddp-meter" style="--done:{min(max(share, 0), 1):.0%}"></span>'

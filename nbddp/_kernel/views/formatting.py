"""How the dashboard words things, in the kernel. Whatever a user wrote passes through `plain` or `escaped`."""

from __future__ import annotations

import html
import re

from nbddp._kernel.run.progress import Board, Items, Row

#: Every state has a shape as well as a word and a colour.
GLYPHS = {
    "starting": "○",
    "receiving": "↓",
    "running": "►",
    "waiting": "◔",
    "breakpoint": "◆",
    "input": "?",
    "returning": "↑",
    "done": "✓",
    "failed": "✗",
    "stopped": "■",
}
_STATES = {"breakpoint": "at a breakpoint", "input": "asking for input"}
_OUTCOMES = {"running": "Running for", "done": "Done in", "failed": "Failed after", "stopped": "Stopped after"}
_ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_TEX = re.compile(r"[$\\]")


def plain(text: str, limit: int = 200) -> str:
    """One printable line of at most `limit` characters."""
    line = _ANSI.sub("", text[: limit * 8]).rstrip("\r\n").expandtabs(4)
    if len(line) > limit:
        line = line[: limit - 1] + "…"
    return line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line)


def escaped(text: str, limit: int = 200) -> str:
    """`plain`, as the content of an HTML element."""
    # Front ends typeset $...$ and \(...\) in HTML output, but not across elements.
    return _TEX.sub(r"<span>\g<0></span>", html.escape(plain(text, limit), quote=False))


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def number(value: float, digits: int = 4) -> str:
    if 10**digits <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def speed(rate: float | None) -> str:
    if rate is None or not rate > 0:
        return ""
    return f"{number(rate, 3)} it/s" if rate >= 1 else f"{number(1 / rate, 3)} s/it"


def state(row: Row) -> str:
    if row.state == "waiting" and row.status and row.status.wait:
        return f"waiting in {row.status.wait.operation}"
    return _STATES.get(row.state, row.state)


def outcome(board: Board) -> str:
    if board.outcome == "running" and not board.rows:
        return f"Getting ready · {duration(board.elapsed())}"
    return f"{_OUTCOMES[board.outcome]} {duration(board.elapsed())}"


def pool(board: Board) -> str:
    """Such as "16 ranks on 2 nodes · nccl"."""
    nodes = len({row.node for row in board.rows.values()})
    size = counted(len(board.rows), "rank") + (f" on {nodes} nodes" if nodes > 1 else "")
    return " · ".join(filter(None, [size if board.rows else "", _done(board.items) if board.items else board.backend]))


def _done(items: Items) -> str:
    failed = f", {len(items.failed):,} failed" if items.failed else ""
    return f"{len(items.done):,} of {counted(len(items.values), 'item')} done{failed}"

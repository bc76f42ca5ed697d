"""Naming what a guard is about: the notebook's variable, and the line of the notebook that is running."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType

from nbddp import _host
from nbddp._training import world

_rank_pid = 0


def claim() -> None:
    """This process is the rank. A DataLoader worker that is forked from it has no way to the notebook."""
    global _rank_pid
    _rank_pid = os.getpid()


def active(guard: str, ranks: int = 2) -> bool:
    """Whether the guard is switched on, and there are at least that many ranks."""
    return guard in _host.current.guards and os.getpid() == _rank_pid and world.world_size() >= ranks


def describe(what: str, itself: Callable[[object], bool], owner: Callable[[object], bool]) -> str:
    """Such as "the model `net` (line 4: `net(x)`)", by a variable that is the thing `itself`, or else its `owner`."""
    namespace = vars(sys.modules["__main__"])
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not namespace:
        frame = frame.f_back
    scopes = [dict(namespace)] if frame is None else [dict(namespace), dict(frame.f_locals)]
    variables = [(name, scope[name]) for scope in scopes for name in sorted(scope) if not name.startswith(("_", "."))]
    names = [f"the {what} `{name}`" for name, value in variables if itself(value)]
    names += [f"the {what} of `{name}`" for name, value in variables if owner(value)]
    text = names[0] if names else f"a {what}"
    if frame is not None and (line := linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()):
        text += f" (line {frame.f_lineno}: `{line if len(line) <= 80 else line[:77] + '...'}`)"
    return text

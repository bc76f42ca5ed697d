"""What guards have in common, on a rank: whether to speak, and how to name the notebook's variable and line."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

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


def describe_model(what: str, wrapper: object, model: object = None) -> str:
    """`describe` for a wrapper, which the notebook may also know by the `model` inside it."""
    part = wrapper if model is None else model

    def holds_it(value: Any) -> bool:
        is_module = issubclass(type(value), sys.modules["torch"].nn.Module)  # isinstance would wake a lazy proxy
        return is_module and any(child is part for child in value.modules())

    return describe(what, lambda value: value is wrapper or value is part, holds_it)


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
